//! Counters from a server's `INFO`.

use actix_redis_sentinel::{Address, testing::Lab};
use anyhow::{Context, Result};
use redis::InfoDict;

pub struct Info(InfoDict);

impl Info {
    pub fn query(lab: &Lab, server: &Address) -> Result<Self> {
        Ok(Self(lab.query(server, redis::cmd("INFO").arg("all"))?))
    }

    pub fn get_number(&self, field: &str) -> Result<f64> {
        self.0.get(field).with_context(|| format!("INFO has no {field}"))
    }

    pub fn count_online_replicas(&self) -> usize {
        let replicas = (0..).map_while(|index| self.0.get::<String>(&format!("slave{index}")));
        replicas.filter(|replica| replica.contains("state=online")).count()
    }

    /// Whether this replica has finished its sync.
    pub fn is_linked(&self) -> bool {
        self.0.get::<String>("master_link_status").is_some_and(|status| status == "up")
    }

    /// How often the server has run `command`, which is given in lower case.
    pub fn count_calls(&self, command: &str) -> u64 {
        let stats: Option<String> = self.0.get(&format!("cmdstat_{command}"));
        stats
            .and_then(|stats| stats.strip_prefix("calls=")?.split(',').next()?.parse().ok())
            .unwrap_or(0)
    }
}
