//! Reports and sweeps as one web page that needs nothing from outside.

mod chart;

use std::fmt::{self, Formatter, Write};

use self::chart::{Axis, Curve};
use super::text::{COLUMNS, scaled, time};
use super::{Distribution, Report, Stage};

const STYLE: &str = include_str!("style.css");

/// Displays as a self-contained HTML page, with no scripts. Every string that it is given stays text.
#[derive(Clone, Debug)]
pub struct Page {
    title: String,
    reports: Vec<(String, Report)>,
    latencies: Vec<Curve>,
    bandwidths: Vec<Curve>,
}

/// A message size in bytes, and what was measured at it.
pub type Point = (u64, f64);

impl Page {
    /// An empty page.
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), reports: Vec::new(), latencies: Vec::new(), bandwidths: Vec::new() }
    }

    /// Adds a section for `report`.
    pub fn report(&mut self, heading: impl Into<String>, report: Report) -> &mut Self {
        self.reports.push((heading.into(), report));
        self
    }

    /// Adds a curve of nanoseconds against message size.
    pub fn latency(&mut self, name: impl Into<String>, points: impl IntoIterator<Item = Point>) -> &mut Self {
        self.latencies.extend(Curve::new(name.into(), points));
        self
    }

    /// Adds a curve of bytes a second against message size.
    pub fn bandwidth(
        &mut self,
        name: impl Into<String>,
        points: impl IntoIterator<Item = Point>,
    ) -> &mut Self {
        self.bandwidths.extend(Curve::new(name.into(), points));
        self
    }

    fn curves(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rate: fn(f64) -> String = |rate| scaled(rate, &["B/s", "kB/s", "MB/s", "GB/s"]);
        f.write_str("<div class=grid>")?;
        for (title, curves, label) in
            [("Latency", &self.latencies, time as _), ("Bandwidth", &self.bandwidths, rate)]
        {
            if !curves.is_empty() {
                write!(f, "<div class=card><h3>{title} against message size</h3>")?;
                chart::curves(f, curves, label)?;
                f.write_str("</div>")?;
            }
        }
        f.write_str("</div>\n")
    }
}

impl fmt::Display for Page {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let title = Text(&self.title);
        write!(
            f,
            "<!doctype html>\n<html lang=en><meta charset=utf-8>\
             <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\
             <meta name=viewport content=\"width=device-width,initial-scale=1\">\
             <title>{title}</title>\n<style>\n{STYLE}</style>\n<h1>{title}</h1>\n"
        )?;
        // The curves belong to no one report, so only a lone report has them in its midst.
        let lone = self.reports.len() == 1;
        if !lone && self.latencies.len() + self.bandwidths.len() > 0 {
            f.write_str("<h2>All sizes</h2>")?;
            self.curves(f)?;
        }
        for (heading, report) in &self.reports {
            writeln!(f, "<h2>{} <small>{}</small></h2>", Text(heading), Text(&report.summary()))?;
            breakdown(f, report)?;
            histograms(f, report)?;
            if lone {
                self.curves(f)?;
            }
            tables(f, report)?;
        }
        f.write_str("</html>\n")
    }
}

/// Displays a string so that it is no markup, in an element or a quoted attribute.
struct Text<'a>(&'a str);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}

/// The number of the style sheet's colour for `stage`.
fn colour(stage: Stage) -> usize {
    Stage::OF_REQUEST.iter().position(|&other| other == stage).unwrap_or(Stage::OF_REQUEST.len())
}

fn breakdown(f: &mut Formatter<'_>, report: &Report) -> fmt::Result {
    f.write_str("<div class=grid><div class=card>")?;
    if report.stages.contains_key(&Stage::CqWait) {
        let total = report.mean(Stage::Total);
        write!(f, "<h3>Where a request's time goes <small>mean {}</small></h3><div class=bar>", time(total))?;
        for stage in Stage::OF_REQUEST {
            let (colour, mean) = (colour(stage), report.mean(stage));
            write!(f, "<span class=c{colour} style=flex-grow:{mean} title=\"{}\"></span>", stage.title())?;
        }
        f.write_str("</div><div class=legend>")?;
        for stage in Stage::OF_REQUEST {
            let (colour, title, mean) = (colour(stage), stage.title(), time(report.mean(stage)));
            write!(f, "<span class=\"key c{colour}\">{title} <b>{mean}</b></span>")?;
        }
        f.write_str("</div>")?;
    }
    f.write_str("<ul>")?;
    report.remarks().try_for_each(|remark| write!(f, "<li>{}", Text(&remark)))?;
    f.write_str("</ul></div></div>\n")
}

fn histograms(f: &mut Formatter<'_>, report: &Report) -> fmt::Result {
    let stages = if report.stages.contains_key(&Stage::Total) {
        [&Stage::OF_REQUEST[..], &[Stage::Total]].concat()
    } else {
        vec![Stage::ReceivePost, Stage::ReceiveCqWait, Stage::ReceivePoll]
    };
    let spreads = || stages.iter().filter_map(|stage| Some((*stage, report.stages.get(stage)?)));
    // One axis for all, so that the eye can compare them.
    let axis = Axis::decades(spreads().flat_map(|(_, spread)| [1.0, Distribution::bucket_end(spread.p999)]));
    f.write_str("<div class=\"grid small\">")?;
    for (stage, spread) in spreads() {
        let (p50, p99) = (time(spread.p50), time(spread.p99));
        write!(f, "<div class=\"card c{}\" title=\"{}\">", colour(stage), Text(stage.meaning()))?;
        write!(f, "<h3>{} <small>p50 {p50}, p99 {p99}</small></h3>", stage.title())?;
        chart::histogram(f, spread, &axis)?;
        f.write_str("</div>")?;
    }
    f.write_str("</div>\n")
}

fn tables(f: &mut Formatter<'_>, report: &Report) -> fmt::Result {
    f.write_str(
        "<div class=\"grid tables\"><div class=card><h3>Stages and calls</h3><table><thead><tr><th>",
    )?;
    COLUMNS.iter().try_for_each(|column| write!(f, "<th>{column}"))?;
    f.write_str("<tbody>")?;
    for (stage, spread) in report.rows() {
        write!(f, "<tr><th title=\"{}\">{}", Text(stage.meaning()), stage.title())?;
        match spread {
            Some(spread) => spread.cells().iter().try_for_each(|cell| write!(f, "<td>{cell}"))?,
            None => write!(f, "<td colspan={}>unavailable", COLUMNS.len())?,
        }
    }
    f.write_str("</table></div><div class=card><h3>CPU time and counts</h3><table><tbody>")?;
    report
        .facts()
        .iter()
        .try_for_each(|(name, value)| write!(f, "<tr><th>{}<td>{}", Text(name), Text(value)))?;
    f.write_str("</table></div></div>\n")
}
