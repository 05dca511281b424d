//! The report of `berth bench`.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Report, row};

pub struct Comparison {
    pub name: &'static str,
    pub iops: f64,
    pub baseline: Option<f64>,
}

pub struct PoolFigures {
    pub pool: String,
    /// What `loads` are compared with.
    pub baseline: Option<&'static str>,
    pub writable: Duration,
    pub loads: Vec<Comparison>,
    /// Compared with the same load before the snapshot.
    pub snapshot: Vec<Comparison>,
    pub pause_micros: Option<u32>,
}

impl Comparison {
    fn ratio(&self) -> Option<f64> {
        self.baseline.map(|baseline| self.iops / baseline)
    }

    fn row(&self) -> Vec<String> {
        let shown = |figure: Option<f64>, digits| figure.map_or("-".into(), |figure| format!("{figure:.digits$}"));
        row([self.name, &shown(Some(self.iops), 0), &shown(self.baseline, 0), &shown(self.ratio(), 2)])
    }

    fn json(&self) -> Value {
        json!({"name": self.name, "iops": self.iops.round(), "baselineIops": self.baseline.map(f64::round), "ratio": self.ratio()})
    }
}

impl Report {
    pub fn pool_figures(figures: &PoolFigures) -> Self {
        let PoolFigures { pool, baseline, writable, loads, snapshot, pause_micros } = figures;
        let under = format!("{} IOPS", baseline.unwrap_or("baseline").to_uppercase());
        let mut rows = vec![row(["LOAD", "VOLUME IOPS", &under, "RATIO"])];
        rows.extend(loads.iter().map(Comparison::row));
        rows.extend(snapshot.first().map(|_| row(["AROUND A SNAPSHOT", "VOLUME IOPS", "BEFORE", "RATIO"])));
        rows.extend(snapshot.iter().map(Comparison::row));
        let milliseconds = |name, time: Duration| row([name, &format!("{:.1} ms", time.as_secs_f64() * 1000.0)]);
        rows.extend(
            pause_micros.map(|pause| milliseconds("the snapshot's pause", Duration::from_micros(pause.into()))),
        );
        rows.push(milliseconds("create to writable", *writable));
        let [loads, snapshot] = [loads, snapshot].map(|all| all.iter().map(Comparison::json).collect::<Value>());
        let json = json!({
            "pool": pool, "baseline": baseline, "loads": loads, "aroundSnapshot": snapshot,
            "pauseMicros": pause_micros, "createToWritableMicros": writable.as_micros(),
        });
        Self::new(rows, json)
    }
}
