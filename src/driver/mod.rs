//! What every data connection shares: the loop that moves bytes and time for a `DeliveryState`,
//! and the start and end of a call.

mod async_driver;
mod cached_reads;
mod connection;
mod data_plane;
mod dialer;
mod pending_bytes;
mod reply;
mod thread;
mod timer;

pub use self::reply::Reply;
pub(crate) use self::{
    async_driver::AsyncDriver,
    cached_reads::{CachedReads, Dispatch},
    connection::ConnectionDriver,
    data_plane::DataPlane,
    dialer::{DataConnection, MAX_RECONNECT_DELAY},
    pending_bytes::{PendingBytes, build_overloaded_error},
    thread::spawn_system_thread,
};
