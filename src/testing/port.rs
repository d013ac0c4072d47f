//! Loopback ports that stay reserved while nothing listens on them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    ops::Range,
};

use socket2::{Domain, Socket, Type};

/// Below the ports that Linux and macOS give to outgoing connections, and Sentinel's own 26379.
const PORT_RANGE: Range<u16> = 10_000..26_000;
const MAX_ATTEMPTS: usize = 1_000;

/// A TCP port that no other lab will pick, in this process or another.
#[derive(Debug)]
pub(super) struct Port {
    number: u16,
    /// The UDP port of the same number: a machine-wide lock that ends with this process.
    _lock: UdpSocket,
}

impl Port {
    pub(super) fn reserve(ip: IpAddr) -> io::Result<Self> {
        let mut outcome = Err(io::ErrorKind::AddrInUse.into());
        for _ in 0..MAX_ATTEMPTS {
            outcome = Self::try_reserve(ip, rand::random_range(PORT_RANGE));
            if outcome.is_ok() {
                break;
            }
        }
        outcome.map_err(|e| io::Error::new(e.kind(), format!("no free port on {ip}: {e}")))
    }

    fn try_reserve(ip: IpAddr, number: u16) -> io::Result<Self> {
        let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))?;
        // The probe never listens, so a copy in a half-spawned child cannot block the server.
        let address = SocketAddr::new(ip, number);
        let probe = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        probe.set_reuse_address(true)?;
        probe.bind(&address.into())?;
        Ok(Self { number, _lock: lock })
    }

    pub(super) fn number(&self) -> u16 {
        self.number
    }
}
