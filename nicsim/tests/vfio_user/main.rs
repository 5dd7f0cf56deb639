//! The vfio-user server, against clients that behave and clients that do not.

#[macro_use]
mod client;

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use client::*;
use hwmodel::cmd::{EnableHcaIn, ManagePagesIn, PageOperation, Status};
use hwmodel::pci;
use libc::{EINVAL, ENOTSUP};
use nicsim::vfio_user::{ResetCause, Server};
use quickcheck::{Arbitrary, Gen};

fn enable(client: &Client) {
    assert_eq!(client.execute(&EnableHcaIn::new(), &[]), Status::OK);
}

fn enable_and_give_a_page(client: &Client) {
    enable(client);
    let mut give = ManagePagesIn::new();
    give.set_op_mod(PageOperation::GIVE.0).set_input_num_entries(1);
    assert_eq!(client.execute(&give, &(BASE + 2 * PAGE).to_be_bytes()), Status::OK);
}

/// Sets the bit that starts a function-level reset, in the PCI Express capability.
fn function_level_reset(client: &Client) {
    let config = client.read(CONFIG, 0, 256);
    let mut capabilities = std::iter::successors(Some(config[0x34]), |&at| Some(config[usize::from(at) + 1]));
    let express = capabilities.find(|&at| at == 0 || config[usize::from(at)] == 0x10).unwrap();
    client.write(CONFIG, u64::from(express) + 8, &0x8000u16.to_le_bytes());
}

#[test]
fn each_way_of_resetting_reports_the_pages_left_behind() {
    let server = Running::start();
    let by_message: fn(&Client) = |client| drop(client.call(RESET, &[], &[]).unwrap());
    for reset in [by_message, function_level_reset] {
        let client = server.driver();
        enable_and_give_a_page(&client);
        reset(&client);
        drop(client);
        let reports = [server.next_report(), server.next_report()];
        let pages = reports.map(|(cause, left)| (cause, left.firmware_pages));
        assert_eq!(pages, [(ResetCause::Requested, 1), (ResetCause::Disconnected, 0)]);
    }
}

#[test]
fn a_client_that_leaves_passes_nothing_to_the_next() {
    let server = Running::start();
    for _ in 0..3 {
        enable_and_give_a_page(&server.driver());
        let (cause, left) = server.next_report();
        assert_eq!((cause, left.firmware_pages, left.dma_faults), (ResetCause::Disconnected, 1, 0));
    }
}

#[test]
fn dma_after_an_unmap_is_a_reported_fault() {
    for (iova, len) in [(BASE, PAGE), (0, u64::MAX), (PAGE, u64::MAX)] {
        let server = Running::start();
        let client = server.driver();
        client.unmap(iova, len);
        client.ring();
        drop(client);
        assert!(server.next_report().1.dma_faults > 0, "unmapping {len:#x} bytes at {iova:#x}");
    }
}

#[test]
fn unmapping_part_of_a_mapping_leaves_the_rest() {
    let server = Running::start();
    let client = server.driver();
    client.unmap(0, u64::MAX);
    client.map(0, BASE, PAGES * PAGE).unwrap();
    client.unmap(BASE + 3 * PAGE, PAGE);
    assert_eq!(client.map(0, BASE + 4 * PAGE, PAGE), Err(EINVAL));
    client.map(0, BASE + 3 * PAGE, PAGE).unwrap();
    enable_and_give_a_page(&client);
}

#[test]
fn a_bad_request_gets_an_errno_and_the_client_may_go_on() {
    let server = Running::start();
    let stranger = server.connect();
    assert_eq!(stranger.call(RESET, &[], &[]), Err(EINVAL));
    assert_eq!(stranger.call(VERSION, &[0], &[]), Err(EINVAL));
    assert_eq!(stranger.call(VERSION, &body![9u16, 0u16], &[]), Err(ENOTSUP));
    drop(stranger);

    let client = server.driver();
    for (command, body, errno) in [
        (999, vec![], ENOTSUP),
        (READ, body![0u64], EINVAL),
        (READ, body![u64::MAX, BAR, 4u32], EINVAL),
        (READ, body![0u64, BAR, u32::MAX], EINVAL),
        (READ, body![4095u64, CONFIG, 2u32], EINVAL),
        (READ, body![0u64, 3u32, 4u32], EINVAL),
        (WRITE, body![0u64, BAR, 8u32, 0u8], EINVAL),
        (REGION_INFO, body![32u32, 0u32, 9u32], EINVAL),
        (SET_IRQS, body![20u32, 0x24u32, 2u32, u32::MAX, 2u32], EINVAL),
        (SET_IRQS, body![20u32, 0x24u32, 2u32, 0u32, 2u32], EINVAL),
        (DMA_MAP, body![32u32, 3u32, PAGES * PAGE, 0u64, PAGE], EINVAL),
        (DMA_MAP, body![32u32, 3u32, 0u64, u64::MAX, PAGE], EINVAL),
        (DMA_MAP, body![32u32, 3u32, 0u64, BASE, PAGE], EINVAL),
    ] {
        assert_eq!(client.call(command, &body, &[client.memory.as_fd()]), Err(errno), "{command} {body:x?}");
    }
    enable(&client);
}

#[test]
fn a_client_that_breaks_the_framing_is_dropped() {
    let server = Running::start();
    for (len, descriptors) in [(0u32, 0), (15, 0), (u32::MAX, 0), (16, 40)] {
        let client = server.connect();
        client.send(&body![0u16, VERSION, len, 0u64], &vec![client.memory.as_fd(); descriptors]);
        assert!(client.is_dropped(), "length {len}, {descriptors} descriptors");
    }
    server.connect().send(&body![0u16, VERSION, 100u32], &[]);
    enable(&server.driver());
}

#[test]
fn a_client_that_stalls_does_not_keep_the_server_from_stopping() {
    let server = Running::start();
    let client = server.driver();
    client.send(&body![0u16, READ, 32u32], &[]);
    drop(server);
    assert!(client.is_dropped());
}

#[test]
fn random_requests_are_all_answered() {
    let server = Running::start();
    let words = [0, 0, 0, 0, 1, 2, 3, 4, 7, 8, 0x14, 0x18, 0x24, 0x1000, BASE as u32, u32::MAX];
    for seed in 0..8 {
        println!("seed {seed}");
        let mut random = Gen::from_size_and_seed(16, seed);
        let client = server.driver();
        for _ in 0..500 {
            let count = usize::arbitrary(&mut random) % 10;
            let body: Vec<_> =
                (0..count).flat_map(|_| random.choose(&words).unwrap().to_ne_bytes()).collect();
            let descriptors = vec![client.memory.as_fd(); usize::arbitrary(&mut random) % 3];
            let answer = client.call(u16::arbitrary(&mut random) % 16, &body, &descriptors);
            assert!(matches!(answer, Ok(_) | Err(EINVAL | ENOTSUP)), "{answer:?}");
        }
    }
    let client = server.driver();
    assert_eq!(client.read(CONFIG, pci::VENDOR_ID, 2), pci::VENDOR_MELLANOX.to_le_bytes());
    enable(&client);
}

#[test]
fn only_a_dead_socket_is_replaced() {
    let refusal = |path| Server::bind(path, function()).err().unwrap().to_string();
    let server = Running::start();
    assert!(refusal(&server.path).contains("another server"));
    assert_eq!(fs::metadata(&server.path).unwrap().permissions().mode() & 0o077, 0);

    let (file, dead) = (server.path.with_file_name("file"), server.path.with_file_name("dead"));
    fs::write(&file, "precious").unwrap();
    assert!(refusal(&file).contains("not a socket"));
    assert_eq!(fs::read_to_string(&file).unwrap(), "precious");

    drop(UnixListener::bind(&dead).unwrap());
    Server::bind(&dead, function()).unwrap();
}
