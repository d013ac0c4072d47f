//! Markdown tables.

pub fn print_header(titles: &[&str]) {
    print_row(titles);
    println!("|{}", "---|".repeat(titles.len()));
}

pub fn print_row(cells: &[impl AsRef<str>]) {
    let cells: Vec<_> = cells.iter().map(AsRef::as_ref).collect();
    println!("| {} |", cells.join(" | "));
}

pub fn format_verdict(met: bool) -> &'static str {
    if met { "yes" } else { "**no**" }
}
