//! `hotcell bench matrix`: tries each project in each profile on each path. `docs/profiles.md`
//! gives the method.

mod baseline;
mod compare;
mod detectors;
mod page;
mod paths;
mod project;
mod registry;
mod results;
mod samples;
mod testbed;

use std::fs;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use hotcell_api::{Profile, word};

pub use self::paths::Path;
use self::project::Project;
use self::results::{Cell, Choice, FORMAT_VERSION, Results};
pub use self::samples::Sample;
use self::testbed::Testbed;
use crate::arguments::Matrix;
use crate::terminal::{note, print_json, print_line, print_list, step};

/// Exits with 1 if anything has escaped.
pub fn run(options: &Matrix, json: bool) -> Result<u8> {
    let named = options.profiles.profiles.as_deref().unwrap_or(&Profile::ALL);
    let profiles: Vec<_> = Profile::ALL.into_iter().filter(|it| named.contains(it)).collect();
    let earlier = options.compare.as_deref().map(compare::read).transpose()?;
    let sources = tempfile::tempdir()?;
    let projects = projects(options, sources.path())?;
    let output = &options.output;
    fs::create_dir_all(output).with_context(|| format!("cannot make {}", output.display()))?;

    let mut results = measure(&Testbed::open(output, &profiles)?, &profiles, &projects, options)?;
    results.regressions =
        earlier.map(|earlier| compare::regressions(&earlier, &results)).unwrap_or_default();
    fs::write(output.join("matrix.json"), serde_json::to_string_pretty(&results)? + "\n")?;
    fs::write(output.join("matrix.html"), page::render(&results).into_string())?;
    if json {
        print_json(&results)?
    } else {
        print(&results)?
    }
    note(format_args!("wrote matrix.json and matrix.html in {}", output.display()));
    Ok(u8::from(results.escapes > 0))
}

fn projects(options: &Matrix, sources: &std::path::Path) -> Result<Vec<Project>> {
    let samples = Sample::value_variants().iter().filter(|sample| {
        options.samples.contains(sample)
            || (options.samples.is_empty() && options.project.is_empty())
    });
    let own = options.project.iter().map(|file| Project::read(file));
    let projects: Vec<_> =
        samples.map(|sample| sample.write(sources)).chain(own).collect::<Result<_>>()?;
    for (index, Project { name, .. }) in projects.iter().enumerate() {
        ensure!(
            projects[..index].iter().all(|other| other.name != *name),
            "two projects are called {name}; rename one"
        );
    }
    Ok(projects)
}

fn measure(
    testbed: &Testbed,
    profiles: &[Profile],
    projects: &[Project],
    options: &Matrix,
) -> Result<Results> {
    let paths = Path::value_variants()
        .iter()
        .filter(|path| options.paths.is_empty() || options.paths.contains(path));
    let (mut costs, mut cells, mut choices) = (Vec::new(), Vec::<Cell>::new(), Vec::new());
    for &profile in profiles {
        costs.push(step(&format!("{profile}: a small task, and memory"), |_| {
            baseline::measure(testbed, profile, options.runs)
        })?);
    }
    for project in projects {
        testbed.registry.serve(project.registry.clone());
        for &profile in profiles {
            let mut trial = paths::Trial::new(testbed, project, profile);
            for &path in paths.clone() {
                let title = format!("{}, {profile}, {}", project.name, word(path));
                cells.push(step(&title, |_| trial.measure(path, options.runs))?);
            }
        }
        choices.push(Choice::of(project, testbed.route(project), &cells));
    }
    Ok(Results {
        version: FORMAT_VERSION,
        hotcell: env!("CARGO_PKG_VERSION").into(),
        emulated: hotcell_runtime::host::is_emulated(),
        escapes: cells.iter().map(Cell::escapes).sum(),
        profiles: costs,
        projects: choices,
        cells,
        regressions: Vec::new(),
    })
}

fn print(results: &Results) -> Result<()> {
    print_list(&results.cells, false, Cell::TITLES, Cell::row)?;
    print_line("")?;
    print_list(&results.profiles, false, results::Cost::TITLES, results::Cost::row)?;
    print_line("")?;
    print_list(&results.projects, false, Choice::TITLES, Choice::row)?;
    print_line("")?;
    results.remarks().iter().try_for_each(print_line)?;
    print_line(results.verdict())
}
