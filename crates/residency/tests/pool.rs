//! The host pool alone.

use std::sync::Arc;

use ebbtide_ir::Bytes;
use ebbtide_residency::{DeviceMemory, InMemoryTier, PinnedMemoryPool, SharedBytes, Stream, Tier};

#[test]
fn a_released_block_is_reused_only_after_its_last_copy() {
    let tier = Arc::new(InMemoryTier::default());
    let pool = PinnedMemoryPool::new(tier.clone(), Bytes(4096));
    let block = pool.acquire(Bytes(100)).unwrap();
    let memory = DeviceMemory::Shared(SharedBytes::new(vec![1; 100]));
    let copy = tier.save(memory, block, Stream::Host).unwrap();
    pool.release(block, Some(copy));
    assert!(!tier.has_ended(copy));
    assert_eq!(pool.acquire(Bytes(100)).unwrap(), block);
    assert!(tier.has_ended(copy));
}

#[test]
fn empty_slabs_make_way_for_a_larger_block() {
    let pool = PinnedMemoryPool::new(Arc::new(InMemoryTier::default()), Bytes::mib(40));
    let blocks = [(); 2].map(|()| pool.acquire(Bytes::mib(16)).unwrap());
    assert!(pool.acquire(Bytes::mib(16)).is_err());
    for block in blocks {
        pool.release(block, None);
    }
    pool.acquire(Bytes::mib(40)).unwrap();
    assert_eq!(pool.reserved_bytes(), Bytes::mib(40));
}

#[test]
fn trimming_keeps_what_is_asked_for_and_what_is_in_use() {
    let pool = PinnedMemoryPool::new(Arc::new(InMemoryTier::default()), Bytes::mib(64));
    let [_kept, rest @ ..] = [(); 3].map(|()| pool.acquire(Bytes::mib(16)).unwrap());
    for block in rest {
        pool.release(block, None);
    }
    pool.trim(Bytes::mib(20));
    assert_eq!(pool.reserved_bytes(), Bytes::mib(32));
    pool.trim(Bytes::ZERO);
    assert_eq!(pool.reserved_bytes(), Bytes::mib(16));
}
