//! A shortcut for the commonest WQE: a reliable send or write of one block and one packet.
//!
//! It makes the same checks and sends the same frame as the general path, in a third of the instructions. When
//! anything is unusual or wrong it changes nothing, and the general path deals with that WQE.

use hwmodel::Layout;
use hwmodel::context::ServiceType;
use hwmodel::roce::{Operation, Reth};
use hwmodel::wqe::{
    BLOCK_BYTES, CTRL_CQ_UPDATE, ControlSegment, DataSegment, INLINE_SEG, InlineSegment, RemoteSegment,
    SEGMENT_BYTES, SendOpcode,
};

use super::egress::Egress;
use super::qp::{Context, QueuePair};
use super::requester::Message;
use super::send_queue::copy_inline;
use crate::port::Port;

impl QueuePair {
    /// Sends the next WQE if it is a short message, and says whether it did.
    #[inline(always)]
    pub(super) fn send_short_message<P: Port>(
        &mut self,
        cx: &mut Context<'_>,
        egress: &mut Egress<'_, P>,
    ) -> bool {
        let requester = &self.requester;
        let ordinary = (self.service == ServiceType::RC)
            & (requester.unsent == 0)
            & requester.broken.is_none()
            & !requester.window_is_full(egress.port);
        let mut block = [0; BLOCK_BYTES];
        if !ordinary || self.sends.read(&cx.nic.memory.iommu, requester.next, &mut block).is_err() {
            return false;
        }
        match ControlSegment::from_prefix(&block).opcode() {
            SendOpcode::SEND => self.send_block::<P, false>(cx, egress, &block),
            SendOpcode::RDMA_WRITE => self.send_block::<P, true>(cx, egress, &block),
            _ => None,
        }
        .is_some()
    }

    #[inline(always)]
    fn send_block<P: Port, const WRITES: bool>(
        &mut self,
        cx: &mut Context<'_>,
        egress: &mut Egress<'_, P>,
        block: &[u8; BLOCK_BYTES],
    ) -> Option<()> {
        let (control, index, psn) =
            (ControlSegment::from_prefix(block), self.requester.next, self.requester.psn);
        if control.wqe_index() != index
            || control.qpn() != self.qpn
            || control.fm_ce_se() & !CTRL_CQ_UPDATE != 0
        {
            return None;
        }
        let (operation, reth_len) =
            if WRITES { (Operation::RDMA_WRITE_ONLY, Reth::SIZE) } else { (Operation::SEND_ONLY, 0) };
        let data_at = ControlSegment::SIZE + if WRITES { RemoteSegment::SIZE } else { 0 };
        let data = block.get(data_at..usize::from(control.ds()) * SEGMENT_BYTES)?;
        let count = DataSegment(*data.first_chunk()?).byte_count();
        let (inline, len) = (count & INLINE_SEG != 0, count & !INLINE_SEG);
        let fits = if inline {
            // No segment may follow it.
            (data.len() - InlineSegment::SIZE).wrapping_sub(len as usize) < SEGMENT_BYTES
        } else {
            data.len() == DataSegment::SIZE && (1..=1 << self.log_mtu).contains(&len)
        };
        if !fits {
            return None;
        }

        let message = Message {
            first: psn,
            packets: 1,
            len,
            index,
            opcode: control.opcode(),
            signalled: control.fm_ce_se() != 0,
        };
        let ack_request = self.requester.wants_ack(Some(&message), egress.port);
        let mut bth = self.header(operation, psn);
        bth.1.set_ack_request(ack_request);
        let nic = &mut *cx.nic;
        egress
            .emit(
                &mut nic.vport,
                &self.route,
                bth,
                reth_len + len as usize,
                #[inline(always)]
                |body| {
                    let (reth, payload) = body.split_at_mut(reth_len);
                    if inline {
                        copy_inline(&data[InlineSegment::SIZE..][..payload.len()], payload);
                    } else {
                        nic.memory.gather(self.pd, data, 0, payload).map_err(drop)?;
                    }
                    if WRITES {
                        let remote = RemoteSegment::from_prefix(&block[ControlSegment::SIZE..]);
                        reth.copy_from_slice(
                            &Reth::new().set_vaddr(remote.raddr()).set_rkey(remote.rkey()).set_length(len).0,
                        );
                    }
                    Ok::<_, ()>(())
                },
            )
            .ok()?;
        self.requester.count_packet(ack_request);
        self.track(cx.scheduler, message, 1);
        Some(())
    }
}
