//! Has the C compiler judge our declarations against the installed headers.

use std::io::Write;
use std::process::{Command, Stdio};

/// Where our part of a struct begins. Newer headers add to the front of `verbs_context`.
fn start(name: &str) -> &'static str {
    if name == "verbs_context" { "offsetof(struct verbs_context, query_port)" } else { "0" }
}

pub fn size(name: &str, oldest: usize, newest: usize) -> String {
    let size = format!("sizeof(struct {name}) - {}", start(name));
    format!("{size} >= {oldest} && {size} <= {newest}")
}

pub fn field(name: &str, field: &str, offset: usize, size: usize) -> String {
    let field = field.trim_start_matches("r#");
    let offset = format!("{} + {offset}", start(name));
    format!("offsetof(struct {name}, {field}) == {offset} && sizeof(((struct {name} *)0)->{field}) == {size}")
}

/// Panics, naming each false claim, unless all hold with `headers` included.
pub fn against(headers: &[&str], claims: &[String]) {
    let includes = ["stddef.h"].iter().chain(headers).map(|header| format!("#include <{header}>\n"));
    let assertions = claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    let source: String = includes.chain(assertions).collect();

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler, cc");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let verdict = compiler.wait_with_output().unwrap();
    assert!(verdict.status.success(), "{}", String::from_utf8_lossy(&verdict.stderr));
}
