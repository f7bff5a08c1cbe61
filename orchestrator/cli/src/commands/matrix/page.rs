//! Renders `matrix.html`, a single page with bar charts and no scripts.

use clap::ValueEnum;
use hotcell_api::{Profile, word};
use hotcell_report::sanitise;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::paths::Path;
use super::results::{Cell, Choice, Cost, Results};

const STYLE: &str =
    ".chart td { border: 0; width: 9em; } .chart .span { width: auto; } .chart .bar { opacity: 1; height: .8em; }
    .container { color: #0072b2; } .gvisor { color: #e69f00; } .microvm { color: #009e73; }";

/// A table cell with more bytes than this may wrap.
const SHORT_CELL: usize = 24;

struct Bar {
    label: String,
    profile: Profile,
    value: f64,
    caption: String,
}

pub fn render(results: &Results) -> Markup {
    let remarks = results.remarks();
    let memory = results.profiles.iter().map(|cost| {
        let [.., caption] = cost.row();
        Bar {
            label: String::new(),
            profile: cost.profile,
            value: cost.sandbox_bytes as f64,
            caption,
        }
    });
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Hotcell's profile matrix" }
                style { (PreEscaped(hotcell_report::STYLE)) (PreEscaped(STYLE)) }
            }
            body {
                h1 { "Hotcell's profile matrix" }
                section #verdict .attention[!remarks.is_empty()] {
                    h2 { (results.verdict()) }
                    ul { @for remark in &remarks { li { (sanitise(remark)) } } }
                }
                h2 { "What auto chooses" }
                (table(Choice::TITLES, results.projects.iter().map(Choice::row)))
                h2 { "What each profile costs" }
                (table(Cost::TITLES, results.profiles.iter().map(Cost::row)))
                (chart("Memory per sandbox", "", memory.collect()))
                @for &path in Path::value_variants() {
                    (chart(&format!("The {} path", word(path)), "median ± standard deviation", times(results, path)))
                }
                h2 { "All cells" }
                (table(Cell::TITLES, results.cells.iter().map(Cell::row)))
            }
        }
    }
}

fn times(results: &Results, path: Path) -> Vec<Bar> {
    let bar = |cell: &Cell| Bar {
        label: cell.project.clone(),
        profile: cell.profile,
        value: cell.time.p50_ms,
        caption: format!(
            "{} ms{}",
            cell.time.describe(),
            if cell.failures.is_empty() { "" } else { ", failed" }
        ),
    };
    results.cells.iter().filter(|cell| cell.path == path).map(bar).collect()
}

fn chart(title: &str, unit: &str, bars: Vec<Bar>) -> Markup {
    let most = bars.iter().map(|bar| bar.value).fold(1.0, f64::max);
    html! {
        @if !bars.is_empty() {
            h2 { (title) small { (unit) } }
            table .chart {
                @for (index, bar) in bars.iter().enumerate() {
                    tr {
                        td { @if index == 0 || bars[index - 1].label != bar.label { (sanitise(&bar.label)) } }
                        td { (bar.profile) }
                        td .number { (bar.caption) }
                        td .span { div .bar .(bar.profile) style=(format!("width: {:.1}%", 100.0 * bar.value / most)) {} }
                    }
                }
            }
        }
    }
}

fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Markup {
    html! {
        table {
            tr { @for title in titles { th { (title.to_lowercase()) } } }
            @for row in rows { tr { @for cell in &row { td .text[cell.len() > SHORT_CELL] { (sanitise(cell)) } } } }
        }
    }
}
