//! The README's program is the example that the driver's tests run.

#[test]
fn the_readme_quotes_the_example_whole() {
    let (readme, example) = (include_str!("../../README.md"), include_str!("../../driver/examples/hello.rs"));
    assert!(
        readme.contains(&format!("```rust\n{example}```")),
        "copy driver/examples/hello.rs into the README"
    );
    assert!(example.lines().count() <= 40);
}
