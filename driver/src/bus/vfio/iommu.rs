//! The two IOMMU calls that vfio-ioctls lacks: the address ranges, and a mapping that may be read-only.

use std::io;
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;

use hwmodel::Iova;
use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_DMA_MAP_FLAG_READ, VFIO_DMA_MAP_FLAG_WRITE, VFIO_IOMMU_INFO_CAPS,
    VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, VFIO_TYPE, vfio_info_cap_header, vfio_iommu_type1_dma_map,
    vfio_iommu_type1_info, vfio_iommu_type1_info_cap_iova_range, vfio_iova_range,
};
use vfio_ioctls::VfioContainer;

const GET_INFO: libc::Ioctl = libc::_IO(VFIO_TYPE as u32, VFIO_BASE + 12);
const MAP_DMA: libc::Ioctl = libc::_IO(VFIO_TYPE as u32, VFIO_BASE + 13);

/// For kernels before 5.4, which report no ranges: clear of the MSI windows, within the narrowest IOMMU.
const CAUTIOUS_RANGE: RangeInclusive<u64> = 1 << 32..=(1 << 39) - 1;

/// The addresses that the container's IOMMU can translate.
pub(super) fn iova_ranges(container: &VfioContainer) -> io::Result<Vec<RangeInclusive<u64>>> {
    let mut len = size_of::<vfio_iommu_type1_info>();
    loop {
        let mut info = vec![0; len];
        info[..4].copy_from_slice(&(len as u32).to_ne_bytes());
        // SAFETY: the kernel writes no more than the length in the buffer's first word.
        check(unsafe { libc::ioctl(container.as_raw_fd(), GET_INFO, info.as_mut_ptr()) })?;
        match word(&info, offset_of!(vfio_iommu_type1_info, argsz)) {
            Some(needed) if needed > len => len = needed,
            _ => return Ok(reported_ranges(&info).unwrap_or_else(|| vec![CAUTIOUS_RANGE])),
        }
    }
}

fn reported_ranges(info: &[u8]) -> Option<Vec<RangeInclusive<u64>>> {
    if word(info, offset_of!(vfio_iommu_type1_info, flags))? & VFIO_IOMMU_INFO_CAPS as usize == 0 {
        return None;
    }
    let next =
        |&at: &usize| word(info, at + offset_of!(vfio_info_cap_header, next)).filter(|&next| next > at);
    let capability = std::iter::successors(word(info, offset_of!(vfio_iommu_type1_info, cap_offset)), next)
        .find(|&at| {
        bytes(info, at).map(u16::from_ne_bytes) == Some(VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE as u16)
    })?;
    let first = capability + offset_of!(vfio_iommu_type1_info_cap_iova_range, iova_ranges);
    let address = |at| bytes(info, at).map(u64::from_ne_bytes);
    (0..word(info, capability + offset_of!(vfio_iommu_type1_info_cap_iova_range, nr_iovas))?)
        .map(|index| first + index * size_of::<vfio_iova_range>())
        .map(|at| Some(address(at)?..=address(at + offset_of!(vfio_iova_range, end))?))
        .collect()
}

fn bytes<const N: usize>(info: &[u8], at: usize) -> Option<[u8; N]> {
    info.get(at..)?.first_chunk().copied()
}

fn word(info: &[u8], at: usize) -> Option<usize> {
    bytes(info, at).map(|word| u32::from_ne_bytes(word) as usize)
}

/// Pins memory and maps it for the device.
///
/// # Safety
///
/// As for `Bus::dma_map`.
pub(super) unsafe fn map(
    container: &VfioContainer,
    iova: Iova,
    host: *mut u8,
    len: usize,
    writable: bool,
) -> io::Result<()> {
    let request = vfio_iommu_type1_dma_map {
        argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
        flags: VFIO_DMA_MAP_FLAG_READ | if writable { VFIO_DMA_MAP_FLAG_WRITE } else { 0 },
        vaddr: host as u64,
        iova: iova.0,
        size: len as u64,
    };
    // SAFETY: the kernel only reads the request, and the caller answers for the memory that it names.
    check(unsafe { libc::ioctl(container.as_raw_fd(), MAP_DMA, &request) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An answer in which another capability comes before the ranges.
    fn info(ranges: &[u64]) -> Vec<u8> {
        let header = |id: u16, next: u32| [&id.to_ne_bytes()[..], &[0; 2], &next.to_ne_bytes()].concat();
        let words = |words: &[u32]| words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>();
        [
            words(&[0, VFIO_IOMMU_INFO_CAPS, 0, 0, 24, 0]),
            header(3, 32),
            header(1, 0),
            words(&[ranges.len() as u32 / 2, 0]),
            ranges.iter().flat_map(|address| address.to_ne_bytes()).collect(),
        ]
        .concat()
    }

    #[test]
    fn ranges_are_found_in_the_capability_chain() {
        let info = info(&[0, 0xfedf_ffff, 0xfef0_0000, 0x7f_ffff_ffff]);
        assert_eq!(reported_ranges(&info), Some(vec![0..=0xfedf_ffff, 0xfef0_0000..=0x7f_ffff_ffff]));
        assert_eq!(reported_ranges(&info[..info.len() - 1]), None);
        assert_eq!(reported_ranges(&[0; 24]), None);
    }
}
