//! Wipes small blocks of memory as they are freed. A passphrase passes through buffers of HTTP/2, TLS and protobuf,
//! which no code of Berth's can reach.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

/// A request's buffers are smaller. The larger blocks carry a volume's data, and wiping those would slow each copy.
const LARGEST_WIPED: usize = 128 << 10;

pub struct WipingAllocator;

// SAFETY: every block comes from `System`, and returns to it with the layout that it was asked for with.
unsafe impl GlobalAlloc for WipingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up a live block of that size.
        unsafe {
            if layout.size() <= LARGEST_WIPED {
                nix::libc::explicit_bzero(block.cast(), layout.size());
            }
            System.dealloc(block, layout);
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises a live block, and a size that makes a valid layout with its alignment.
        unsafe {
            if layout.size() > LARGEST_WIPED {
                return System.realloc(block, layout, size);
            }
            let moved = System.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
