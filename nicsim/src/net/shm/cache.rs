//! Moving cache lines between cores: prefetches, and stores that bypass the cache when those are faster.
//!
//! Between cores that share no cache, an ordinary store must first take its line back from the consumer, and
//! streaming stores move half as much again. Between cores that share one, they move half as much. A thread can
//! be moved at any time, so both are timed now and then.

#![allow(unsafe_code, reason = "cache instructions")]

use std::time::{Duration, Instant};

pub(super) const LINE: usize = 64;
/// Frames timed each way in a trial, and frames from one trial to the next.
const SAMPLES: usize = 16;
const PERIOD: usize = 1024;

/// Asks for the line at `address` ahead of its use.
#[inline(always)]
pub(super) fn prefetch<const FOR_WRITING: bool>(address: *const Line) {
    macro_rules! either {
        ($write:literal, $read:literal) => {
            // SAFETY: a prefetch has no effect that a program can see.
            unsafe {
                if FOR_WRITING {
                    std::arch::asm!($write, in(reg) address, options(nostack, readonly, preserves_flags));
                } else {
                    std::arch::asm!($read, in(reg) address, options(nostack, readonly, preserves_flags));
                }
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    either!("prefetchw [{}]", "prefetcht0 [{}]");
    #[cfg(target_arch = "aarch64")]
    either!("prfm pstl1keep, [{}]", "prfm pldl1keep, [{}]");
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Line(pub(super) [u8; LINE]);

/// Copies lines without bringing the destination into the cache. Nobody may read it before [`finish_streaming`].
pub(super) fn stream(from: &[Line], to: &mut [Line]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64, a line is four aligned vectors, and the ring calls `finish_streaming` before it lets the lines be read.
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_stream_si128};
        for (from, to) in from.iter().zip(to) {
            let (from, to) = (from.0.as_ptr().cast::<__m128i>(), to.0.as_mut_ptr().cast::<__m128i>());
            (0..4).for_each(|part| _mm_stream_si128(to.add(part), from.add(part).read()));
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(from);
}

/// Orders what this thread has streamed before its later stores.
#[inline(always)]
pub(super) fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// Decides, frame by frame, whether to stream.
#[derive(Default)]
pub(super) struct StreamingTrial {
    /// Frames since the last trial began.
    frames: usize,
    /// Time spent in this trial on ordinary frames, and on streamed ones.
    times: [Duration; 2],
    began: Option<Instant>,
    streaming_wins: bool,
}

impl StreamingTrial {
    /// Says whether the frame that is about to be written should be streamed.
    #[inline]
    pub(super) fn begin(&mut self) -> bool {
        // The trial ends the period, so that the first lap's page faults are over by then.
        match self.frames.checked_sub(PERIOD) {
            None => self.streaming_wins,
            Some(sample) => {
                self.began = Some(Instant::now());
                sample >= SAMPLES
            }
        }
    }

    /// That frame has been written.
    #[inline]
    pub(super) fn end(&mut self) {
        if let Some(began) = self.began.take() {
            self.times[(self.frames - PERIOD) / SAMPLES] += began.elapsed();
        }
        self.frames += 1;
        if self.frames == PERIOD + 2 * SAMPLES {
            let [ordinary, streamed] = std::mem::take(&mut self.times);
            // Streaming also makes the consumer read from memory, so it must win clearly.
            (self.frames, self.streaming_wins) = (0, streamed * 9 < ordinary * 8);
        }
    }
}
