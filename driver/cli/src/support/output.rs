//! Results on stdout: lines, JSON lines and tables. Unlike `println!`, none panics on a closed pipe.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use serde::Serialize;

use crate::support::failure::{Failure, Outcome};

/// Prints one line.
pub fn line(text: impl Display) -> Outcome {
    writeln!(std::io::stdout(), "{text}").map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Failure::OutputClosed,
        _ => Failure::new(format!("cannot write to stdout: {error}")),
    })
}

/// Prints one JSON object on a line of its own.
pub fn json(object: &impl Serialize) -> Outcome {
    line(serde_json::to_string(object)?)
}

/// Prints `rows` under `header`, each column as wide as its widest cell.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Outcome {
    let rows: Vec<_> = std::iter::once(header.map(String::from)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        line(cells.join("  ").trim_end())
    })
}

/// A table cell for a value that may be absent.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
