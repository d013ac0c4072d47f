//! From samples to the rows of the table.

use super::{
    cells::{Cell, Statistic},
    meter::Sample,
};
use crate::{clients::ClientKind, markdown};

impl Statistic {
    fn get_value(self, sample: &Sample) -> f64 {
        match self {
            Self::Rate => sample.calls_per_second,
            Self::P50 => sample.p50,
            Self::P999 => sample.p999,
        }
    }

    /// The figure on a scale where more is better.
    pub fn compute_score(self, sample: &Sample) -> f64 {
        if self == Self::Rate { self.get_value(sample) } else { self.get_value(sample).recip() }
    }

    pub fn format_value(self, sample: &Sample) -> String {
        let value = self.get_value(sample);
        match self {
            Self::Rate if value >= 1e4 => format!("{:.0}k/s", value / 1e3),
            Self::Rate => format!("{value:.0}/s"),
            Self::P50 | Self::P999 => format!("{value:.0} µs"),
        }
    }
}

/// The median of each figure. There must be a sample.
pub fn compute_median(samples: &[Sample]) -> Sample {
    let median_of = |statistic: fn(&Sample) -> f64| {
        let mut values: Vec<_> = samples.iter().map(statistic).collect();
        values.sort_by(f64::total_cmp);
        values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
    };
    Sample {
        calls_per_second: median_of(|sample| sample.calls_per_second),
        cpu_per_call: median_of(|sample| sample.cpu_per_call),
        servers_busy: median_of(|sample| sample.servers_busy),
        p50: median_of(|sample| sample.p50),
        p99: median_of(|sample| sample.p99),
        p999: median_of(|sample| sample.p999),
    }
}

/// One statistic of one of our interfaces, compared with the peers.
pub struct Row {
    pub title: String,
    pub required: f64,
    statistic: Statistic,
    least_cpu: bool,
    ours: Sample,
    socket: Option<Sample>,
    /// The best first.
    peers: Vec<(ClientKind, Sample)>,
}

impl Row {
    pub fn list_for_cell(cell: &Cell, medians: &[(ClientKind, Sample)]) -> Vec<Self> {
        let mut rows = Vec::new();
        for &(subject, required) in cell.subjects {
            let Some(&(_, ours)) = medians.iter().find(|(client_kind, _)| *client_kind == subject)
            else {
                continue;
            };
            for &statistic in cell.statistics {
                let mut peers = medians.to_vec();
                peers.retain(|(client_kind, _)| cell.peers.contains(client_kind));
                peers.sort_by(|(_, a), (_, b)| {
                    statistic.compute_score(b).total_cmp(&statistic.compute_score(a))
                });
                let socket = medians.iter().find(|(kind, _)| *kind == ClientKind::Socket);
                let socket = socket.filter(|_| subject == ClientKind::Ours).map(|it| it.1);
                let required = match (cell.socket_fraction, socket, peers.first()) {
                    (Some(fraction), Some(socket), Some((_, best))) => {
                        required.min(fraction * socket.calls_per_second / best.calls_per_second)
                    }
                    _ => required,
                };
                let detail = match (subject, statistic) {
                    (ClientKind::ConnectionLike, _) => ", ConnectionLike",
                    (ClientKind::Addr, _) => ", Client::addr",
                    (_, Statistic::P50) => ", p50",
                    (_, Statistic::P999) => ", p99.9",
                    (_, Statistic::Rate) => "",
                };
                let title = format!("{}{detail}", cell.title);
                rows.push(Self {
                    title,
                    required,
                    statistic,
                    least_cpu: cell.least_cpu,
                    ours,
                    socket,
                    peers,
                });
            }
        }
        rows
    }

    /// How many times better ours is than the best peer, if a peer ran.
    pub fn compute_ratio(&self) -> Option<f64> {
        let (_, best) = self.peers.first()?;
        Some(self.statistic.compute_score(&self.ours) / self.statistic.compute_score(best))
    }

    pub fn meets_requirement(&self) -> Option<bool> {
        let uses_least_cpu =
            self.peers.iter().all(|(_, peer)| self.ours.cpu_per_call < peer.cpu_per_call);
        Some(self.compute_ratio()? >= self.required && (uses_least_cpu || !self.least_cpu))
    }
}

pub fn print(rows: &[Row]) {
    let titles = [
        "Workload",
        "Ours (CPU per call, p99 latency)",
        "Servers busy",
        "Peers, best first",
        "Bare socket",
        "Ratio",
        "Target",
        "Met",
    ];
    markdown::print_header(&titles);
    for row in rows {
        let format_sample = |sample: &Sample| {
            let p99 =
                if sample.p99 > 0.0 { format!(", {:.0} µs", sample.p99) } else { String::new() };
            format!("{} ({:.2} µs{p99})", row.statistic.format_value(sample), sample.cpu_per_call)
        };
        let peers: Vec<_> = row
            .peers
            .iter()
            .map(|(peer, sample)| format!("{peer} {}", format_sample(sample)))
            .collect();
        markdown::print_row(&[
            row.title.clone(),
            format_sample(&row.ours),
            format!("{:.0}%", 100.0 * row.ours.servers_busy),
            peers.join(", "),
            row.socket.map(|it| row.statistic.format_value(&it)).unwrap_or_default(),
            row.compute_ratio().map(|ratio| format!("{ratio:.2}")).unwrap_or_default(),
            format!("{:.2}{}", row.required, if row.least_cpu { ", least CPU" } else { "" }),
            row.meets_requirement().map(markdown::format_verdict).unwrap_or_default().to_owned(),
        ]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{clients::ClientKind::*, speed::cells::CELLS};

    fn build_sample(value: f64, cpu_per_call: f64) -> Sample {
        Sample {
            calls_per_second: value,
            cpu_per_call,
            servers_busy: 0.0,
            p50: value,
            p99: value,
            p999: value,
        }
    }

    fn build_first_row(name: &str, medians: &[(ClientKind, Sample)]) -> Row {
        Row::list_for_cell(CELLS.iter().find(|cell| cell.name == name).unwrap(), medians).remove(0)
    }

    #[test]
    fn ratio_is_to_the_best_peer_for_rates_and_latencies() {
        let medians = [(Ours, 200.0), (Addr, 900.0), (Fred, 50.0), (Rustis, 100.0)]
            .map(|(client_kind, value)| (client_kind, build_sample(value, 1.0)));
        assert_eq!(build_first_row("core/get-256", &medians).compute_ratio(), Some(2.0));
        assert_eq!(build_first_row("core/latency", &medians).compute_ratio(), Some(0.25));
    }

    #[test]
    fn get_target_is_the_lower_of_twice_the_best_peer_and_nine_tenths_of_a_socket() {
        let get_target = |socket_rate| {
            let rates = [(Ours, 150.0), (Socket, socket_rate), (Rustis, 100.0)];
            build_first_row(
                "core/get-256",
                &rates.map(|(kind, rate)| (kind, build_sample(rate, 1.0))),
            )
            .required
        };
        assert_eq!([get_target(200.0), get_target(300.0)], [1.8, 2.0]);
    }

    #[test]
    fn slower_peer_with_less_cpu_fails_a_least_cpu_cell() {
        let with = |cpu| {
            [
                (Ours, build_sample(9.0, 2.0)),
                (Rustis, build_sample(9.0, 3.0)),
                (Fred, build_sample(1.0, cpu)),
            ]
        };
        assert_eq!(build_first_row("core/set-master", &with(2.5)).meets_requirement(), Some(true));
        assert_eq!(build_first_row("core/set-master", &with(1.5)).meets_requirement(), Some(false));
    }

    #[test]
    fn median_ignores_an_outlier() {
        let samples = [4.0, 900.0, 1.0, 2.0].map(|value| build_sample(value, 1.0));
        assert_eq!(compute_median(&samples).calls_per_second, 3.0);
        assert_eq!(compute_median(&samples[..3]).calls_per_second, 4.0);
    }
}
