//! Decodes a command and its answer into one line of text, from the layouts' declarations.

use core::fmt::{self, Display, Formatter};

use crate::Layout;
use crate::caps::{AtomicCaps, CapType, DeviceMemoryCap, EthernetCap, FlowTableCap, HcaCap, RoceCap};
use crate::cmd::{self, AccessRegisterIn, CommandIn, CommandOut, Opcode, RegisterId, Status};

/// Bytes at the start of every input and output that mean the same for all commands.
const HEADER_BYTES: usize = 8;
/// How many entries of a list of pages are shown.
const SHOWN_ENTRIES: usize = 4;

/// A command and its answer, which display as `OPCODE field=value ... -> STATUS field=value ...`.
///
/// Fields that are zero are left out, and those of a nested context read `qpc.pd=7`. Set bits that no declared
/// field covers read `qpc@0x680=0x10`: the offset in bits of their 32-bit word, and those bits of the word. A list
/// of 64-bit entries reads `list[LENGTH]=FIRST,SECOND,...`. No value holds a space.
#[derive(Clone, Copy, Debug)]
pub struct Exchange<'a> {
    input: &'a [u8],
    output: Option<&'a [u8]>,
}

impl<'a> Exchange<'a> {
    /// Takes any bytes. `output` is `None` if firmware never answered.
    pub fn new(input: &'a [u8], output: Option<&'a [u8]>) -> Self {
        Self { input, output }
    }

    /// Shows one direction, after its header.
    fn body(&self, f: &mut Formatter<'_>, bytes: &[u8], shape: Option<Shape>) -> fmt::Result {
        let Some(shape) = shape else { return raw(f, Path::ROOT, bytes, HEADER_BYTES) };
        (shape.show)(f, Path::ROOT, bytes, HEADER_BYTES)?;
        let tail = bytes.get(shape.size..).unwrap_or_default();
        let header = CommandIn::from_prefix(self.input);
        match header.opcode() {
            Opcode::QUERY_HCA_CAP | Opcode::SET_HCA_CAP => {
                let page = CapType(header.op_mod() >> 1);
                named_tail(f, &page, tail, capability_page(page))
            }
            Opcode::ACCESS_REG => {
                let id = AccessRegisterIn::from_prefix(self.input).register_id();
                named_tail(f, &id, tail, register(id))
            }
            _ => list(f, tail),
        }
    }
}

impl Display for Exchange<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut asked: CommandIn = header(self.input);
        let shapes = cmd::shapes(asked.opcode());
        write!(f, "{} bytes={}", asked.opcode(), self.input.len())?;
        structure(f, Path::ROOT, asked.set_opcode(Opcode(0)))?;
        self.body(f, self.input, shapes.map(|(input, _)| input))?;

        let Some(output) = self.output else { return f.write_str(" -> UNANSWERED") };
        let mut answer: CommandOut = header(output);
        write!(f, " -> {} bytes={}", answer.status(), output.len())?;
        structure(f, Path::ROOT, answer.set_status(Status::OK))?;
        self.body(f, output, shapes.map(|(_, output)| output))
    }
}

fn capability_page(page: CapType) -> Option<Shape> {
    Some(match page {
        CapType::GENERAL => Shape::of::<HcaCap>(),
        CapType::ATOMIC => Shape::of::<AtomicCaps>(),
        CapType::ETHERNET_OFFLOADS => Shape::of::<EthernetCap>(),
        CapType::FLOW_TABLE => Shape::of::<FlowTableCap>(),
        CapType::DEVICE_MEMORY => Shape::of::<DeviceMemoryCap>(),
        CapType::ROCE => Shape::of::<RoceCap>(),
        _ => return None,
    })
}

fn register(id: RegisterId) -> Option<Shape> {
    Some(match id {
        RegisterId::PAOS => Shape::of::<cmd::PaosReg>(),
        RegisterId::PMTU => Shape::of::<cmd::PmtuReg>(),
        RegisterId::PTYS => Shape::of::<cmd::PtysReg>(),
        RegisterId::PFCC => Shape::of::<cmd::PfccReg>(),
        RegisterId::PPCNT => Shape::of::<cmd::PpcntReg>(),
        RegisterId::PVLC => Shape::of::<cmd::PvlcReg>(),
        _ => return None,
    })
}

/// A layout that is chosen at run time.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    size: usize,
    /// Its last argument is how many bytes at the start to leave out.
    show: fn(&mut Formatter<'_>, Path<'_>, &[u8], usize) -> fmt::Result,
}

impl Shape {
    pub(crate) const fn of<L: Describe + Layout>() -> Self {
        Self {
            size: L::SIZE,
            show: |f, path, bytes, skipped| {
                let mut layout = L::from_prefix(bytes);
                layout.bytes_mut()[..skipped].fill(0);
                structure(f, path, &layout)
            },
        }
    }
}

/// The name of a field, after those of the structures that hold it.
#[derive(Clone, Copy)]
pub struct Path<'a>(Option<(&'a Path<'a>, &'a dyn Display)>);

impl<'a> Path<'a> {
    const ROOT: Self = Self(None);

    pub(crate) fn join(&'a self, name: &'a dyn Display) -> Self {
        Self(Some((self, name)))
    }
}

impl Display for Path<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            None => Ok(()),
            Some((Path(None), name)) => name.fmt(f),
            Some((holder, name)) => write!(f, "{holder}.{name}"),
        }
    }
}

/// What `layout!` generates for the trace.
pub(crate) trait Describe {
    /// Shows each declared field that is not zero.
    fn fields(&self, f: &mut Formatter<'_>, path: Path<'_>) -> fmt::Result;
    fn bytes_mut(&mut self) -> &mut [u8];
}

pub(crate) fn structure<L: Describe + Layout>(
    f: &mut Formatter<'_>,
    path: Path<'_>,
    layout: &L,
) -> fmt::Result {
    layout.fields(f, path)?;
    let mut undeclared = *layout;
    let bytes = undeclared.bytes_mut();
    for bit in L::FIELDS.iter().flat_map(|field| field.offset..field.offset + field.width) {
        bytes[bit / 8] &= !(0x80 >> (bit % 8));
    }
    raw(f, path, bytes, 0)
}

/// Small numbers are counts and read best in decimal; larger ones are mostly ids, masks and addresses.
pub(crate) fn number(f: &mut Formatter<'_>, path: Path<'_>, value: u64) -> fmt::Result {
    if value < 256 { write!(f, " {path}={value}") } else { write!(f, " {path}={value:#x}") }
}

/// Shows the bytes up to the last that is not zero.
pub(crate) fn hexadecimal(f: &mut Formatter<'_>, path: Path<'_>, bytes: &[u8]) -> fmt::Result {
    write!(f, " {path}=x")?;
    bytes[..used(bytes)].iter().try_for_each(|byte| write!(f, "{byte:02x}"))
}

fn used(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)
}

fn header<L: Layout>(bytes: &[u8]) -> L {
    L::from_prefix(&bytes[..bytes.len().min(HEADER_BYTES)])
}

/// The big-endian words of `size` bytes, the last padded with zeroes.
fn words(bytes: &[u8], size: usize) -> impl Iterator<Item = u64> {
    bytes.chunks(size).map(move |chunk| {
        chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)) << (8 * (size - chunk.len()))
    })
}

fn raw(f: &mut Formatter<'_>, path: Path<'_>, bytes: &[u8], from: usize) -> fmt::Result {
    let mut set = words(bytes, 4).enumerate().skip(from / 4).filter(|&(_, word)| word != 0);
    set.try_for_each(|(index, word)| write!(f, " {path}@{:#x}={word:#x}", index * 32))
}

fn named_tail(f: &mut Formatter<'_>, name: &dyn Display, tail: &[u8], shape: Option<Shape>) -> fmt::Result {
    let path = Path::ROOT.join(name);
    if let Some(shape) = shape {
        (shape.show)(f, path, tail, 0)?;
    }
    raw(f, path, tail, shape.map_or(0, |shape| shape.size))
}

fn list(f: &mut Formatter<'_>, tail: &[u8]) -> fmt::Result {
    let len = used(tail).div_ceil(8);
    for (index, entry) in words(tail, 8).take(len).enumerate() {
        match index {
            0 => write!(f, " list[{len}]={entry:#x}")?,
            1..SHOWN_ENTRIES => write!(f, ",{entry:#x}")?,
            _ => return f.write_str(",..."),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use quickcheck::{Arbitrary, Gen};

    use super::*;
    use crate::cmd::{Command, CreateQpIn, CreateQpOut, QueryHcaCapIn};
    use crate::context::{Ads, Qpc, ServiceType};
    use crate::{OpenEnum, Qpn};

    fn input<C: Command>(command: &C, tail: &[u8]) -> Vec<u8> {
        [&C::OPCODE.0.to_be_bytes(), &command.as_bytes()[2..], tail].concat()
    }

    #[test]
    fn nested_fields_stray_bits_and_pages_all_show() {
        let mut qpc = *Qpc::new().set_st(ServiceType::UD).set_primary_address_path(*Ads::new().set_rlid(9));
        qpc.0[0x10] = 0x80;
        let pages: Vec<u8> = (1..=5u64).flat_map(|page| (page << 12).to_be_bytes()).collect();
        let asked = input(CreateQpIn::new().set_qpc(qpc), &pages);
        let answer = CreateQpOut::new().set_qpn(Qpn(0x1234)).0;
        assert_eq!(
            Exchange::new(&asked, Some(&answer)).to_string(),
            "CREATE_QP bytes=312 qpc.st=UD qpc.primary_address_path.rlid=9 qpc@0x80=0x80000000 \
             list[5]=0x1000,0x2000,0x3000,0x4000,... -> OK bytes=16 qpn=0x1234"
        );
    }

    #[test]
    fn the_input_chooses_the_layout_of_the_answer() {
        let asked = input(QueryHcaCapIn::new().set_op_mod(CapType::ATOMIC.current()), &[]);
        let answer = [&[0; 16][..], &AtomicCaps::new().set_atomic_size_qp(8).0, &[0, 0, 1]].concat();
        assert_eq!(
            Exchange::new(&asked, Some(&answer)).to_string(),
            "QUERY_HCA_CAP bytes=16 op_mod=7 -> OK bytes=275 ATOMIC.atomic_size_qp=8 ATOMIC@0x800=0x100"
        );
    }

    #[test]
    fn an_unknown_command_shows_its_words_and_the_refusal() {
        let answer = CommandOut::new().set_status(Status::BAD_OP_ERR).set_syndrome(0xabcd).0;
        let asked = [0xee, 0xee, 0, 3, 0, 0, 0, 0, 0, 0, 0, 7];
        assert_eq!(
            Exchange::new(&asked, Some(&answer)).to_string(),
            "0xeeee bytes=12 uid=3 @0x40=0x7 -> BAD_OP_ERR bytes=16 syndrome=0xabcd"
        );
        assert!(Exchange::new(&asked, None).to_string().ends_with("-> UNANSWERED"));
    }

    #[test]
    fn any_bytes_make_words_of_name_and_value() {
        for (seed, &(_, opcode)) in Opcode::VALUES.iter().enumerate() {
            let random = &mut Gen::from_size_and_seed(700, seed as u64);
            let asked = [(opcode as u16).to_be_bytes().to_vec(), Vec::arbitrary(random)].concat();
            let line = Exchange::new(&asked, Some(&Vec::arbitrary(random))).to_string();
            let bare = line.split(' ').filter(|word| !word.contains('=')).count();
            assert_eq!(bare, 3, "seed {seed}: {line}");
        }
    }
}
