//! Measurements of the test process: its memory and its exported metrics.

use metrics_exporter_prometheus::PrometheusHandle;

#[cfg(target_os = "linux")]
pub(crate) fn get_resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024
}

/// The sum of the series of `redis_sentinel_{name}` whose labels contain each of `labels`, if there
/// are any.
pub(crate) fn sum_series(exporter: &PrometheusHandle, name: &str, labels: &[&str]) -> Option<f64> {
    let (text, prefix) = (exporter.render(), format!("redis_sentinel_{name}{{"));
    let series = text.lines().filter_map(|line| line.strip_prefix(&prefix)?.split_once("} "));
    let series = series.filter(|(all, _)| labels.iter().all(|label| all.contains(label)));
    series.map(|(_, value)| value.parse::<f64>().unwrap()).reduce(|a, b| a + b)
}
