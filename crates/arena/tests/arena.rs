//! The arena's promises, checked against what the kernel reports.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::ptr::NonNull;
use std::time::Duration;

use ebbtide_arena::{Arena, Overhead};

const MIB: usize = 1 << 20;

/// A block that is filled when made, and checked when freed.
struct Block<'a> {
    arena: &'a Arena,
    start: NonNull<u8>,
    size: usize,
    fill: u8,
}

impl<'a> Block<'a> {
    fn new(arena: &'a Arena, size: usize, fill: u8) -> Self {
        let start = arena.allocate(size).unwrap();
        // SAFETY: the block has `size` bytes, and is ours.
        unsafe { start.write_bytes(fill, size) };
        Self {
            arena,
            start,
            size,
            fill,
        }
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        // SAFETY: the block is live and initialised until it is freed below.
        let bytes = unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.size) };
        let filled = [self.fill; 4096];
        assert!(bytes.chunks(4096).all(|it| it == &filled[..it.len()]));
        // SAFETY: this is its last use.
        unsafe { self.arena.free(self.start) };
    }
}

fn resident_mib(start: NonNull<u8>, mib: usize) -> usize {
    // SAFETY: sysconf only reads.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mut pages = vec![0; mib * MIB / page];
    // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
    let status = unsafe { libc::mincore(start.as_ptr().cast(), mib * MIB, pages.as_mut_ptr()) };
    assert_eq!(status, 0);
    pages.iter().filter(|&&state| state & 1 == 1).count() * page / MIB
}

/// Runs a test in a process of its own, unless this is that. Other tests' memory would count.
fn has_passed_alone(test: &str) -> bool {
    let is_alone = std::env::var_os("EBBTIDE_TEST_ALONE").is_some();
    if !is_alone {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.arg(test).env("EBBTIDE_TEST_ALONE", "1");
        assert!(alone.status().unwrap().success());
    }
    !is_alone
}

#[test]
fn a_block_that_fits_no_gap_takes_the_gaps_memory() {
    if has_passed_alone("a_block_that_fits_no_gap") {
        return;
    }
    let arena = Arena::with_capacity(256 * MIB).unwrap();
    let lease = arena.lease();
    let mut blocks: Vec<_> = (0..8)
        .map(|fill| Block::new(&arena, 4 * MIB, fill))
        .collect();
    let start = blocks[0].start;
    blocks.retain(|block| block.fill % 2 == 1);
    blocks.push(Block::new(&arena, 16 * MIB, 9));
    assert_eq!(resident_mib(start, 128), 32);

    blocks.clear();
    assert_eq!(resident_mib(start, 128), 32);
    drop(lease);
    assert_eq!(resident_mib(start, 128), 0);
}

#[test]
fn blocks_keep_their_bytes_and_alignment_through_churn() {
    let arena = Arena::with_capacity(512 * MIB).unwrap();
    let _lease = arena.lease();
    let mut random = fastrand::Rng::with_seed(1);
    let mut blocks = Vec::new();
    for round in 0..600 {
        let size = random.usize(1..1 << [10, 17, 23][round % 3]);
        let block = Block::new(&arena, size, round as u8);
        assert!(
            block
                .start
                .addr()
                .get()
                .is_multiple_of(if size < 65536 { 64 } else { 4096 })
        );
        assert!(arena.contains(block.start.addr().get()));
        blocks.push(block);
        if round % 50 == 0 {
            arena.return_fragments();
        }
        if blocks.len() > 20 {
            blocks.swap_remove(random.usize(..20));
        }
        assert_eq!(
            arena.usage().allocated,
            blocks.iter().map(|block| block.size).sum::<usize>()
        );
    }
}

#[test]
fn the_gaps_between_blocks_can_be_returned_and_filled_again() {
    let arena = Arena::with_capacity(256 * MIB).unwrap();
    let _lease = arena.lease();
    let mut blocks: Vec<_> = (0..64).map(|it| Block::new(&arena, MIB / 2, it)).collect();
    let start = blocks[0].start;
    blocks.retain(|block| block.fill % 4 == 1);
    let reading = || (resident_mib(start, 64), arena.usage().fragmentation / MIB);
    assert_eq!(reading(), (32, 24));
    arena.return_fragments();
    assert_eq!(reading(), (8, 0));

    blocks.extend((0..8).map(|fill| Block::new(&arena, MIB, fill)));
    assert_eq!(reading(), (16, 0));
    blocks.clear();
    assert_eq!(reading(), (0, 0));
}

#[test]
fn a_reading_gives_the_peak_since_the_last() {
    let arena = Arena::with_capacity(64 * MIB).unwrap();
    let _kept = Block::new(&arena, MIB, 1);
    drop(Block::new(&arena, 5 * MIB, 2));
    let usage = arena.usage();
    assert_eq!(
        (usage.allocated, usage.peak, usage.fragmentation),
        (MIB, 6 * MIB, MIB)
    );
    assert_eq!(arena.usage().peak, MIB);
}

#[test]
fn what_cannot_be_had_is_refused() {
    let arena = Arena::with_capacity(64 * MIB).unwrap();
    for size in [0, 65 * MIB, usize::MAX - 8191, usize::MAX] {
        assert_eq!(arena.allocate(size), None);
    }
}

#[test]
fn overhead_is_growth_within_steps_and_the_arena_makes_way_for_it() {
    if has_passed_alone("overhead_is_growth") {
        return;
    }
    let arena = Arena::with_capacity(256 * MIB).unwrap();
    let _lease = arena.lease();
    let mut overhead = Overhead::new(&arena);
    let _between_steps = black_box(vec![1u8; 64 * MIB]);
    overhead.begin_step();
    let blocks = [1, 2].map(|fill| Block::new(&arena, 16 * MIB, fill));
    let start = blocks[0].start;
    let _within_the_step = black_box(vec![1u8; 16 * MIB]);
    std::thread::sleep(Duration::from_millis(20));
    assert!((15..=17).contains(&(overhead.bytes() / MIB)));
    drop(blocks);
    assert!((14..=18).contains(&resident_mib(start, 64)));
}

#[test]
fn a_block_is_taken_in_full_however_long_it_stays_unfilled() {
    if has_passed_alone("a_block_is_taken_in_full") {
        return;
    }
    let arena = Arena::with_capacity(256 * MIB).unwrap();
    let _lease = arena.lease();
    let before = arena.taken();
    let block = arena.allocate(64 * MIB).unwrap();
    let growth_mib = || (arena.taken() + 2 * MIB).saturating_sub(before) / MIB;
    for filled in [0, 24 * MIB] {
        // SAFETY: the block is larger, and is ours.
        unsafe { block.write_bytes(1, filled) };
        // Longer than any sample is remembered.
        std::thread::sleep(Duration::from_millis(1100));
        assert!((64..=70).contains(&growth_mib()), "{}", growth_mib());
    }
}
