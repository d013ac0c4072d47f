//! The ratios as an SVG bar chart.

use std::fmt::{self, Display, Formatter};

use super::report::Row;

const LABEL_WIDTH: f64 = 320.0;
const PIXELS_PER_UNIT: f64 = 130.0;
/// Longer bars are cut here, and keep their true label.
const MAX_RATIO: f64 = 3.0;
const TOP_MARGIN: usize = 56;
const ROW_HEIGHT: usize = 20;

pub struct Chart<'a>(pub &'a [Row]);

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rows: Vec<_> =
            self.0.iter().filter_map(|row| Some((row, row.compute_ratio()?))).collect();
        let x = |ratio: f64| LABEL_WIDTH + ratio.min(MAX_RATIO) * PIXELS_PER_UNIT;
        let (width, bottom) = (x(MAX_RATIO) + 60.0, TOP_MARGIN + rows.len() * ROW_HEIGHT);
        writeln!(
            f,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22" font-size="14" font-weight="bold">Times better than the best peer</text>
<text x="12" y="40">The line is level with that peer. An orange bar misses its target.</text>"##,
            bottom + 12,
        )?;
        for (index, (row, ratio)) in rows.into_iter().enumerate() {
            let (y, end) = (TOP_MARGIN + index * ROW_HEIGHT, x(ratio));
            let colour = if row.meets_requirement() == Some(true) { "#2b6cb0" } else { "#dd6b20" };
            writeln!(
                f,
                r#"<text x="{}" y="{baseline}" text-anchor="end">{}</text><rect x="{LABEL_WIDTH}" y="{y}" width="{:.0}" height="14" fill="{colour}"/><text x="{:.0}" y="{baseline}">{ratio:.2}</text>"#,
                LABEL_WIDTH - 8.0,
                row.title,
                end - LABEL_WIDTH,
                end.max(x(1.0)) + 6.0,
                baseline = y + 11,
            )?;
        }
        writeln!(
            f,
            "<path d=\"M{} {} V{bottom}\" stroke=\"#000\"/>\n</svg>",
            x(1.0),
            TOP_MARGIN - 4
        )
    }
}
