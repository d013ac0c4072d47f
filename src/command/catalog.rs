//! One client's definitions of the commands that the table lacks.

use std::sync::{
    Arc, PoisonError, RwLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::sync::SetOnce;

use super::Definition;

/// A name past either limit is not looked up, and so stays a write.
const MAX_NAME_COUNT: usize = 2048;
const MAX_NAME_BYTES: usize = 64;

/// Keyed by the name in lower case.
#[derive(Default)]
pub(crate) struct CommandCatalog(RwLock<HashMap<Box<[u8]>, Arc<Lookup>>>);

/// The one `COMMAND INFO` for a name. It has no `Debug`, because the name is a caller's bytes.
pub(crate) struct Lookup {
    pub(crate) name: Box<[u8]>,
    is_started: AtomicBool,
    /// `None` if the server does not know the name, or denies the lookup.
    pub(crate) result: SetOnce<Option<Definition>>,
}

impl Lookup {
    /// Returns `true` to the one caller that must query the server.
    pub(crate) fn try_start(&self) -> bool {
        !self.is_started.swap(true, Relaxed)
    }

    pub(crate) fn get_definition(&self) -> Option<&Definition> {
        self.result.get()?.as_ref()
    }
}

impl CommandCatalog {
    pub(crate) fn get_or_insert(&self, name: &[u8]) -> Option<Arc<Lookup>> {
        if name.len() > MAX_NAME_BYTES {
            return None;
        }
        let name: SmallVec<u8, MAX_NAME_BYTES> = name.iter().map(u8::to_ascii_lowercase).collect();
        if let Some(lookup) = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&*name) {
            return Some(Arc::clone(lookup));
        }
        let mut lookups = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if lookups.len() >= MAX_NAME_COUNT {
            lookups.retain(|_, it| it.get_definition().is_some() || Arc::strong_count(it) > 1);
        }
        (lookups.len() < MAX_NAME_COUNT).then(|| {
            Arc::clone(lookups.entry((*name).into()).or_insert_with_key(|name| {
                let (is_started, result) = (AtomicBool::new(false), SetOnce::new());
                Arc::new(Lookup { name: name.clone(), is_started, result })
            }))
        })
    }

    /// Removes `lookup` if only the catalog and the caller hold it. Returns whether it did.
    pub(crate) fn remove_if_unused(&self, lookup: &Arc<Lookup>) -> bool {
        let mut lookups = self.0.write().unwrap_or_else(PoisonError::into_inner);
        Arc::strong_count(lookup) <= 2 && lookups.remove(&lookup.name).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arbitrary_names_use_bounded_memory_and_leave_capacity_for_new_ones() {
        let catalog = CommandCatalog::default();
        let insert = |index: usize| catalog.get_or_insert(index.to_string().as_bytes());
        let in_use = Vec::from_iter((0..MAX_NAME_COUNT + 5).filter_map(insert));
        assert_eq!(in_use.len(), MAX_NAME_COUNT);

        drop(in_use);
        assert!((0..3 * MAX_NAME_COUNT).all(|index| insert(index).is_some()));
        assert!(catalog.0.read().unwrap().len() <= MAX_NAME_COUNT);
        assert!(catalog.get_or_insert(&[b'x'; MAX_NAME_BYTES + 1]).is_none());
    }
}
