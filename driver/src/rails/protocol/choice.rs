//! Which rail takes the next message, and which the next stripe.

use super::net::Net;
use super::path::{DELAYED_FRAMES, LinkState, Path};

/// The messages that may be on their way over one link.
const LINK_CREDITS: usize = 32;
/// The stripes that may be.
pub const LINK_STRIPES: usize = 4;

/// The usable rails of the best health and priority.
pub fn eligible(paths: &[Path]) -> impl Iterator<Item = (usize, &Path, &LinkState)> + Clone {
    let usable =
        paths.iter().enumerate().filter_map(|(index, path)| Some((index, path, path.usable_link()?)));
    let best = usable.clone().map(|(_, path, _)| path.rank()).min();
    usable.filter(move |(_, path, _)| Some(path.rank()) == best)
}

/// Slow firmware is asked for keys only if this holds. Otherwise its rail copies what it carries.
pub fn all_slow(net: &impl Net, paths: &[Path]) -> bool {
    paths.iter().filter(|path| path.up_link().is_some()).all(|path| net.is_slow(path.local))
}

/// Unequal weights dictate the shares: the rail whose turn it is gets the work, or nobody does.
fn by_weight(paths: &[Path], turn: impl Fn(&Path) -> u64) -> Option<(usize, &LinkState)> {
    let mut weights = eligible(paths).map(|(_, path, _)| path.weight);
    let first = weights.next()?;
    weights.find(|&weight| weight != first)?;
    eligible(paths).min_by_key(|(_, path, _)| turn(path)).map(|(index, _, link)| (index, link))
}

/// What `bytes` add to a rail's place in a round robin.
pub fn turn_cost(path: &Path, bytes: usize) -> u64 {
    bytes as u64 * 256 / u64::from(path.weight)
}

#[inline]
fn has_credit(link: &LinkState) -> bool {
    !link.full && link.messages.len() < LINK_CREDITS
}

#[inline(always)]
pub fn for_message(paths: &[Path], distance: impl Fn(&Path) -> u32) -> Option<usize> {
    match paths {
        // One rail, alone or with fallbacks, leaves nothing to weigh.
        [first, rest @ ..]
            if let Some(link) = first.usable_link()
                && (rest.is_empty() || rest.iter().all(|other| other.rank() > first.rank())) =>
        {
            has_credit(link).then_some(0)
        }
        _ => weigh_for_message(paths, distance),
    }
}

#[inline(never)]
fn weigh_for_message(paths: &[Path], distance: impl Fn(&Path) -> u32) -> Option<usize> {
    if let Some((index, link)) = by_weight(paths, |path| path.message_turn) {
        return has_credit(link).then_some(index);
    }
    // Credits come back in batches, so a smaller difference says nothing about a rail.
    eligible(paths)
        .filter(|(_, _, link)| has_credit(link))
        .min_by_key(|(_, path, link)| {
            (distance(path), link.messages.len() / DELAYED_FRAMES, path.message_turn)
        })
        .map(|(index, ..)| index)
}

/// The rail that would finish a stripe of `len` bytes first, unless it is so slow that the others would have
/// finished all `remaining` bytes by then.
pub fn for_stripe(paths: &[Path], len: usize, remaining: usize) -> Option<usize> {
    let has_room = |link: &LinkState| !link.full && link.pulling.len() < LINK_STRIPES;
    if let Some((index, link)) = by_weight(paths, |path| path.stripe_turn) {
        return has_room(link).then_some(index);
    }
    // A rail that has not been measured is taken to be as fast as any.
    let fastest = eligible(paths).filter_map(|(_, path, _)| path.rate).fold(1.0, f64::max);
    let rate = |path: &Path| path.rate.unwrap_or(fastest);
    let queued = |link: &LinkState| link.pulling.iter().map(|pulling| pulling.stripe.len).sum::<usize>();
    let (finish, _, index) = eligible(paths)
        .filter(|(_, _, link)| has_room(link))
        .map(|(index, path, link)| ((queued(link) + len) as f64 / rate(path), path.stripe_turn, index))
        .min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
    let (bytes, pace) = eligible(paths)
        .filter(|&(other, ..)| other != index)
        .fold((remaining, 0.0), |(bytes, pace), (_, path, link)| (bytes + queued(link), pace + rate(path)));
    let others_busy = eligible(paths).any(|(other, _, link)| other != index && !has_room(link));
    (!others_busy || finish * pace <= bytes as f64).then_some(index)
}
