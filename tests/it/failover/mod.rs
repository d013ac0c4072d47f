//! Master discovery and failover, under master and sentinel faults.

mod load;
mod masters;
mod planned;
mod sentinels;
