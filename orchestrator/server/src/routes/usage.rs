use axum::Extension;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error, Period, UsageReport, UsageRow};
use hotcell_engine::UsageQuery;
use hotcell_sync::blocking;
use hotcell_tenant::Caller;
use jiff::Timestamp;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::Repeated;
use crate::extract::Query;
use crate::{ApiError, App, body};

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    Json,
    Csv,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wanted {
    /// The start: a month or a day in UTC, or a full hour in RFC 3339.
    from: Option<String>,
    /// The end, which is not included.
    to: Option<String>,
    /// Give each such period rows of its own.
    #[param(inline)]
    period: Option<Period>,
    /// Give each task and sandbox rows of its own.
    #[serde(default)]
    by_work: bool,
    /// Only this tenant. Without it, an operator gets all.
    tenant: Option<String>,
    #[param(inline)]
    format: Option<Format>,
}

/// What tasks and sandboxes have used, summed for each tenant.
#[utoipa::path(
    get, path = "/v1/usage",
    params(
        Wanted,
        ("by_label" = Option<Vec<String>>, Query, description = "Give each value of this label rows of its own."),
        ("label" = Option<Vec<String>>, Query, description = "`NAME=VALUE`, or `NAME` for any value. All must match."),
    ),
    responses((status = OK, content((UsageReport = "application/json"), (String = "text/csv")))),
)]
pub async fn get_usage(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(Wanted { from, to, period, by_work, tenant, format }): Query<Wanted>,
    Query(repeated): Query<Repeated>,
) -> Result<Response, ApiError> {
    let (from, to) = (parse_hour("from", from)?, parse_hour("to", to)?);
    let (labels, by_labels) = (repeated.all("label")?, repeated.all("by_label")?);
    let query =
        UsageQuery { from, to, tenant, labels, period, by_work, by_labels: by_labels.clone() };
    let report = app.engine.usage.report(&caller, query).await?;
    if format != Some(Format::Csv) {
        return body::of_page(report).await;
    }
    let csv = blocking(move || Ok(to_csv(&report.rows, &by_labels)?)).await?;
    Ok((body::typed("text/csv; charset=utf-8"), csv).into_response())
}

fn parse_hour(field: &str, text: Option<String>) -> Result<Option<String>, Error> {
    let Some(text) = text else { return Ok(None) };
    let time = ["", "T00:00Z", "-01T00:00Z"]
        .into_iter()
        .find_map(|rest| format!("{}{rest}", text.trim()).parse::<Timestamp>().ok());
    let is_full_hour = |time: &Timestamp| time.as_nanosecond() % 3_600_000_000_000 == 0;
    let hour = time.filter(is_full_hour).map(|time| time.strftime("%Y-%m-%dT%H").to_string());
    hour.map(Some).ok_or_else(|| {
        Code::InvalidRequest.because(format!(
            "{field}: usage is kept by the hour in UTC; write 2030-01, 2030-01-31 or 2030-01-31T23:00Z"
        ))
    })
}

fn to_csv(rows: &[UsageRow], by_labels: &[String]) -> anyhow::Result<Vec<u8>> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    let titles = "tenant period work labels tasks sandboxes vcpus memory_mib vcpu_seconds memory_gib_seconds \
        running_seconds paused_seconds cpu_seconds sent_bytes received_bytes stored_bytes stored_byte_seconds";
    let label_titles = by_labels.iter().map(|name| format!("label:{name}"));
    csv.write_record(titles.split(' ').map(String::from).chain(label_titles))?;
    for row in rows {
        let (usage, labels) = (&row.usage, serde_json::to_string(&row.labels)?);
        let group =
            (as_text(&row.tenant), &row.period, &row.work, labels, row.tasks, row.sandboxes);
        let size = (row.vcpus, row.memory_mib, row.vcpu_seconds, row.memory_gib_seconds);
        let time = (usage.running_seconds, usage.paused_seconds, usage.cpu_seconds);
        let bytes = (
            usage.sent_bytes,
            usage.received_bytes,
            usage.stored_bytes,
            usage.stored_byte_seconds as u128,
        );
        let values = by_labels.iter().map(|name| row.labels.get(name).map(|value| as_text(value)));
        csv.serialize((group, size, time, bytes, Vec::from_iter(values)))?;
    }
    Ok(csv.into_inner()?)
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: &str) -> String {
    let is_formula =
        cell.trim_start().starts_with(['=', '+', '-', '@']) || cell.starts_with(['\t', '\r', '\'']);
    if is_formula { format!("'{cell}") } else { cell.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_full_hour_in_utc() {
        for (text, hour) in [
            ("2030-02", Some("2030-02-01T00")),
            (" 2030-02-03 ", Some("2030-02-03T00")),
            ("2030-02-03T04:00Z", Some("2030-02-03T04")),
            ("2030-02-03T00:30:00.000+05:30", Some("2030-02-02T19")),
            ("2030-02-03T04:01Z", None),
            ("2030-02-03T04:00", None),
            ("2030-02-30", None),
            ("yesterday", None),
        ] {
            assert_eq!(
                parse_hour("from", Some(text.into())).ok().flatten().as_deref(),
                hour,
                "{text}"
            );
        }
    }
}
