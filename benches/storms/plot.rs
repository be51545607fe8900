//! Load and goodput over time, one panel for each rule.

use std::{error::Error, ops::Range, path::Path};

use plotters::prelude::*;
use tower_steady_benches::storms::{Rule, Step, Tally};

const LOAD: RGBColor = RGBColor(213, 94, 0);
const GOODPUT: RGBColor = RGBColor(0, 114, 178);

/// Draws the `seconds` of each rule's run, averaged over `smooth` steps.
pub(crate) fn draw(
    path: &Path,
    title: &str,
    seconds: Range<f64>,
    smooth: usize,
    tallies: &[Tally],
) -> Result<(), Box<dyn Error>> {
    let page = SVGBackend::new(path, (960, 330)).into_drawing_area();
    page.fill(&WHITE)?;
    let panels = page.margin(10, 0, 0, 10).titled(title, ("sans-serif", 22))?.split_evenly((1, 3));
    for ((panel, rule), tally) in panels.iter().zip(Rule::CLIENTS).zip(tallies) {
        let caption = format!("{}: {:.1}% failed", rule.name(), tally.percent_failed());
        let mut chart = ChartBuilder::on(panel)
            .caption(caption, ("sans-serif", 17))
            .margin(10)
            .x_label_area_size(36)
            .y_label_area_size(44)
            .build_cartesian_2d(seconds.clone(), 0..1_500)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .x_labels(5)
            .y_labels(5)
            .x_label_formatter(&|second| format!("{second:.0}"))
            .label_style(("sans-serif", 14))
            .x_desc("seconds")
            .draw()?;

        let load: fn(&Step) -> f64 = |step| step.load;
        let lines = [
            ("attempts a second", LOAD, load),
            ("successes a second", GOODPUT, |step| step.goodput),
        ];
        for (label, colour, rate) in lines {
            let points = tally.timeline.chunks(smooth).enumerate().map(|(index, steps)| {
                let second = (index as f64 + 0.5) * smooth as f64 * Step::SECONDS;
                (second, (steps.iter().map(rate).sum::<f64>() / smooth as f64) as i32)
            });
            let style = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(points.filter(|(at, _)| seconds.contains(at)), style))?
                .label(label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        if rule == Rule::Steady {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperRight)
                .label_font(("sans-serif", 14))
                .draw()?;
        }
    }
    Ok(page.present()?)
}
