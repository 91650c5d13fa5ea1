//! Writing values that are counted elsewhere as Prometheus's counters and gauges.

use std::collections::HashSet;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

/// The values as they stood at one scrape.
#[derive(Debug, Default)]
pub struct Readings(Vec<MetricFamily>);

#[derive(Debug)]
struct MetricFamily {
    kind: MetricType,
    name: &'static str,
    help: &'static str,
    label: Option<&'static str>,
    /// Each sample with the value of its label.
    samples: Vec<(String, f64)>,
}

impl Readings {
    pub fn add(&mut self, kind: MetricType, name: &'static str, help: &'static str, value: f64) {
        self.0.push(MetricFamily {
            kind,
            name,
            help,
            label: None,
            samples: vec![(String::new(), value)],
        });
    }

    pub fn add_by<K: Into<String>>(
        &mut self,
        label: &'static str,
        (kind, name, help): (MetricType, &'static str, &'static str),
        samples: impl IntoIterator<Item = (K, f64)>,
    ) {
        let samples = samples.into_iter().map(|(key, value)| (key.into(), value)).collect();
        self.0.push(MetricFamily { kind, name, help, label: Some(label), samples });
    }
}

impl Collector for Readings {
    /// Counters are written as given, with `_total` in the family's name too. That is the format
    /// which every Prometheus reads; the library's own naming is OpenMetrics'.
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for MetricFamily { kind, name, help, label, samples } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (key, value) in samples {
                match label {
                    Some(label) => {
                        family.encode_family(&[(*label, escape(key))])?.encode_gauge(value)?
                    }
                    None => family.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}

/// Workers choose their own names, and the library writes label values as they are.
fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

/// A series that appears twice fails the whole scrape, so a repeated name gets a number.
pub fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut taken = HashSet::new();
    let unused = |name: &str| {
        let numbered = (2_u32..).map(|number| format!("{name}#{number}"));
        std::iter::once(name.to_owned()).chain(numbered).find(|name| taken.insert(name.clone()))
    };
    names.filter_map(unused).collect()
}

#[cfg(test)]
mod tests {
    use prometheus_client::encoding::text;
    use prometheus_client::metrics::MetricType::Counter;
    use prometheus_client::registry::Registry;

    use super::*;

    #[test]
    fn any_names_make_distinct_and_well_formed_labels() {
        let mut readings = Readings::default();
        let names = distinct(["a", "a#2", "a", "\"} 1\n\\"].into_iter());
        readings.add_by("worker", (Counter, "x_total", "X"), names.iter().map(|name| (name, 1.0)));
        let (mut registry, mut body) = (Registry::with_prefix("coli"), String::new());
        registry.register_collector(Box::new(readings));
        text::encode_registry(&mut body, &registry).unwrap();
        let expected = r#"# HELP coli_x_total X
# TYPE coli_x_total counter
coli_x_total{worker="a"} 1.0
coli_x_total{worker="a#2"} 1.0
coli_x_total{worker="a#3"} 1.0
coli_x_total{worker="\"} 1\n\\"} 1.0
"#;
        assert_eq!(body, expected);
    }
}
