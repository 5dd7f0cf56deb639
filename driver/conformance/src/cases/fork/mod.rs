//! The cases about fork, marks and huge pages.

mod children;
mod huge;
mod lifetime;
mod marks;
mod spawn;
mod stream;

use super::Case;

pub const CASES: &[Case] = &[
    Case(1, "a static buffer is rewritten after a fork", stream::from_static),
    Case(1, "a static buffer is rewritten after a legacy kernel's fork", |scene| {
        stream::from_static(&scene.legacy()?)
    }),
    Case(
        1,
        "control: with the policy Off, a legacy kernel sends stale bytes",
        stream::stale_on_legacy_kernel,
    ),
    Case(1, "a huge page is rewritten after a fork", stream::from_huge_page),
    Case(1, "control: with the policy Off, a huge page sends stale bytes", stream::stale_on_huge_page),
    Case(2, "the child reads a page of which half is registered", children::half_a_page),
    Case(2, "a legacy kernel warns once of a shared page", |scene| children::half_a_page(&scene.legacy()?)),
    Case(3, "eight workers churn the heap", children::workers),
    Case(4, "the child reads an idle cached vector under every policy", children::idle_vector),
    Case(4, "a legacy kernel's child reads an idle cached vector", |scene| {
        children::idle_vector(&scene.legacy()?)
    }),
    Case(5, "children refuse old handles and open their own, while threads register", children::many),
    Case(6, "a fork succeeds with every huge page in driver buffers", huge::all_taken),
    Case(7, "system, popen, posix_spawn and Command under traffic", spawn::under_traffic),
    Case(8, "overlapping registrations leave no mark behind", marks::overlaps),
    Case(9, "unaligned ranges of huge pages, and of small and huge together", huge::unaligned),
    Case(10, "20,000 other mappings do not slow a registration", huge::among_many_mappings),
    Case(11, "a reused address stays protected until its own release", marks::reused_address),
    Case(18, "a sleeping child does not keep a killed parent's device", lifetime::killed_parent),
    Case(19, "handles drop in any order with work pending", lifetime::drop_orders),
    Case(19, "a forgotten operation keeps its memory", lifetime::forgotten),
];
