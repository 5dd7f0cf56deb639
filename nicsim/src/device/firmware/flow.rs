//! Commands for flow tables, their groups and their entries.

use hwmodel::Layout;
use hwmodel::cmd::*;

use super::caps::{LOG_MAX_DESTINATIONS, LOG_MAX_FLOW_TABLE};
use super::error::{add, at_most, find, no_reserved_bits, refuse, remove, require};
use super::{DONE, Executor, Outcome};
use crate::device::ethernet::{Entry, Ethernet, FlowTable, Group, Key, Steering};
use crate::device::log_limit;

const TABLE: &str = "flow table";
const GROUP: &str = "flow group";

impl Executor<'_> {
    fn steering(&mut self, table_type: u8) -> Outcome<&mut Steering> {
        require!(
            table_type == TABLE_NIC_RX,
            "only tables for receiving are offered, and not type {table_type}"
        );
        Ok(&mut self.ethernet()?.steering)
    }

    pub(super) fn create_flow_table(
        &mut self,
        command: CreateFlowTableIn,
        _: &[u8],
    ) -> Outcome<CreateFlowTableOut> {
        let (context, steering) = (command.flow_table_context(), self.steering(command.table_type())?);
        at_most("log_size", context.log_size(), LOG_MAX_FLOW_TABLE)?;
        let (level, size) = (context.level(), 1 << context.log_size());
        let (miss, (groups, entries)) = (miss_table(steering, &context, level)?, Default::default());
        let id = add(&mut steering.tables, TABLE, |_| FlowTable { level, size, miss, groups, entries })?;
        miss.into_iter().for_each(|miss| steering.tables.retain(miss));
        Ok(*CreateFlowTableOut::new().set_table_id(id))
    }

    pub(super) fn modify_flow_table(&mut self, command: ModifyFlowTableIn, _: &[u8]) -> Outcome {
        let (id, steering) = (command.table_id(), self.steering(command.table_type())?);
        require!(command.modify_field_select() == MODIFY_TABLE_MISS, "only what a miss does can change");
        let level = find(&mut steering.tables, TABLE, id)?.level;
        let miss = miss_table(steering, &command.flow_table_context(), level)?;
        let before = std::mem::replace(&mut find(&mut steering.tables, TABLE, id)?.miss, miss);
        miss.into_iter().for_each(|miss| steering.tables.retain(miss));
        before.into_iter().for_each(|miss| steering.tables.release(miss));
        DONE
    }

    /// Being the root does not hold a table: Linux destroys its last one as it is.
    pub(super) fn destroy_flow_table(&mut self, command: DestroyFlowTableIn, _: &[u8]) -> Outcome {
        let steering = self.steering(command.table_type())?;
        let table = remove(&mut steering.tables, TABLE, command.table_id())?;
        table.miss.into_iter().for_each(|miss| steering.tables.release(miss));
        steering.root.take_if(|root| *root == command.table_id());
        DONE
    }

    pub(super) fn set_flow_table_root(&mut self, command: SetFlowTableRootIn, _: &[u8]) -> Outcome {
        let steering = self.steering(command.table_type())?;
        let root = (command.op_mod() != DISCONNECT_ROOT).then(|| command.table_id());
        root.map(|id| find(&mut steering.tables, TABLE, id)).transpose()?;
        steering.root = root;
        DONE
    }

    pub(super) fn create_flow_group(
        &mut self,
        command: CreateFlowGroupIn,
        _: &[u8],
    ) -> Outcome<CreateFlowGroupOut> {
        let mask = mask(&command)?;
        let Steering { tables, groups, .. } = self.steering(command.table_type())?;
        let table = find(tables, TABLE, command.table_id())?;
        let (first, last, size) = (command.start_flow_index(), command.end_flow_index(), table.size);
        require!(first <= last && last < size, "a table of {size} entries has no range {first} to {last}");
        if let Some(other) = table.groups.range(..=last).next_back().and_then(|(_, &id)| groups.get(id)) {
            let taken = &other.indices;
            require!(
                *taken.end() < first,
                "entries {} to {} belong to another group",
                taken.start(),
                taken.end()
            );
        }
        let group =
            Group { table: command.table_id(), indices: first..=last, mask, values: Default::default() };
        let id = add(groups, GROUP, |_| group)?;
        table.groups.insert(first, id);
        tables.retain(command.table_id());
        Ok(*CreateFlowGroupOut::new().set_group_id(id))
    }

    pub(super) fn destroy_flow_group(&mut self, command: DestroyFlowGroupIn, _: &[u8]) -> Outcome {
        let (table, steering) = (command.table_id(), self.steering(command.table_type())?);
        group_of(steering, table, command.group_id())?;
        let group = remove(&mut steering.groups, GROUP, command.group_id())?;
        find(&mut steering.tables, TABLE, table)?.groups.remove(group.indices.start());
        steering.tables.release(table);
        DONE
    }

    pub(super) fn set_flow_entry(&mut self, command: SetFteIn, list: &[u8]) -> Outcome {
        let (context, id, index) = (command.flow_context(), command.table_id(), command.flow_index());
        no_reserved_bits(&context, 0)?;
        let steering = self.steering(command.table_type())?;
        let table = find(&mut steering.tables, TABLE, id)?;
        let (level, before) = (table.level, table.entries.get(&index).cloned());
        let (mut entry, changes) = match (before, command.op_mod() == MODIFY_ENTRY) {
            (Some(entry), true) => (entry, command.modify_enable_mask()),
            (None, false) => (new_entry(steering, &command)?, u8::MAX),
            (Some(_), false) => refuse!(Status::BAD_RES_STATE_ERR, "entry {index} is in use"),
            (None, true) => refuse!(Status::BAD_RES_ERR, "{TABLE} {id:#x} has no entry {index}"),
        };
        let ethernet = &mut self.engine.ethernet;
        if changes & (MODIFY_ACTION | MODIFY_DESTINATIONS) != 0 {
            (entry.tirs, entry.next_table) = destinations(ethernet, &context, level, list)?;
        }
        if changes & MODIFY_FLOW_TAG != 0 {
            entry.flow_tag = context.flow_tag();
        }
        take_entry(ethernet, id, index);
        put_entry(ethernet, id, index, entry)
    }

    pub(super) fn delete_flow_entry(&mut self, command: DeleteFteIn, _: &[u8]) -> Outcome {
        let (id, index) = (command.table_id(), command.flow_index());
        self.steering(command.table_type())?;
        match take_entry(&mut self.engine.ethernet, id, index) {
            Some(()) => DONE,
            None => refuse!(Status::BAD_RES_ERR, "{TABLE} {id:#x} has no entry {index}"),
        }
    }
}

/// Checks that a table of `level` may pass frames on to this one.
fn next_table(steering: &mut Steering, level: u8, id: u32) -> Outcome<u32> {
    let next = find(&mut steering.tables, TABLE, id)?.level;
    require!(next > level, "a table of level {level} cannot lead to one of level {next}");
    Ok(id)
}

fn miss_table(steering: &mut Steering, context: &FlowTableContext, level: u8) -> Outcome<Option<u32>> {
    no_reserved_bits(context, 0)?;
    match context.table_miss_action() {
        MissAction::DEFAULT => Ok(None),
        MissAction::FORWARD => next_table(steering, level, context.table_miss_id()).map(Some),
        other => refuse!(Status::BAD_PARAM_ERR, "table_miss_action {other} is not offered"),
    }
}

fn key(param: &MatchParam) -> Outcome<Key> {
    let misc = param.misc_parameters().first_undeclared_bit(0).map(|bit| bit + MatchHeaders::SIZE * 8);
    match param.outer_headers().first_undeclared_bit(0).or(misc).or(param.first_undeclared_bit(0)) {
        Some(bit) => refuse!(
            Status::BAD_PARAM_ERR,
            "bit {bit:#x} of fte_match_param cannot be matched; the outer Ethernet, IP, TCP and UDP headers can"
        ),
        None => Ok(Key::new(param)),
    }
}

fn mask(command: &CreateFlowGroupIn) -> Outcome<Key> {
    let (criteria, enabled) = (command.match_criteria(), command.match_criteria_enable());
    require!(
        (enabled & MATCH_OUTER != 0 || criteria.outer_headers() == MatchHeaders::new())
            && (enabled & MATCH_MISC != 0 || criteria.misc_parameters() == MatchMisc::new()),
        "the mask has a part that match_criteria_enable does not name"
    );
    key(&criteria)
}

fn group_of(steering: &mut Steering, table: u32, id: u32) -> Outcome<&mut Group> {
    let group = find(&mut steering.groups, GROUP, id)?;
    require!(group.table == table, "{GROUP} {id:#x} belongs to another table");
    Ok(group)
}

/// An entry that so far drops what it matches.
fn new_entry(steering: &mut Steering, command: &SetFteIn) -> Outcome<Entry> {
    let (context, index) = (command.flow_context(), command.flow_index());
    if steering.entries >= 1 << log_limit::FLOWS {
        refuse!(Status::LIM_ERR, "the function has {} flow entries, and can have no more", steering.entries);
    }
    let (value, group) =
        (key(&context.match_value())?, group_of(steering, command.table_id(), context.group_id())?);
    require!(group.indices.contains(&index), "entry {index} lies outside its group's {:?}", group.indices);
    require!(value.under(&group.mask) == value, "the entry's value has bits outside its group's mask");
    Ok(Entry { group: context.group_id(), value, flow_tag: 0, tirs: Vec::new(), next_table: None })
}

/// The TIRs and the table to which an entry in a table of `level` forwards.
fn destinations(
    ethernet: &mut Ethernet,
    context: &FlowContext,
    level: u8,
    list: &[u8],
) -> Outcome<(Vec<u32>, Option<u32>)> {
    let (size, limit) = (context.destination_list_size() as usize, 1 << LOG_MAX_DESTINATIONS);
    match context.action() {
        FlowAction::DROP => require!(size == 0, "an entry that drops has no destinations"),
        FlowAction::FORWARD => {
            require!((1..=limit).contains(&size), "an entry forwards to 1 to {limit} places")
        }
        other => {
            refuse!(Status::BAD_PARAM_ERR, "action {other} is not offered; an entry can forward or drop")
        }
    }
    let Some(list) = list.as_chunks().0.get(..size) else {
        refuse!(Status::BAD_INP_LEN_ERR, "destination_list_size is {size}, and {} bytes follow", list.len());
    };
    let (mut tirs, mut table) = (Vec::new(), None);
    for destination in list.iter().map(|&bytes| Destination(bytes)) {
        no_reserved_bits(&destination, 0)?;
        let id = destination.destination_id();
        match destination.destination_type() {
            DestinationType::TIR => tirs.push(find(&mut ethernet.tirs, "TIR", id).and(Ok(id))?),
            DestinationType::FLOW_TABLE if table.is_none() => {
                table = Some(next_table(&mut ethernet.steering, level, id)?);
            }
            _ => refuse!(Status::BAD_PARAM_ERR, "an entry can forward only to TIRs and to one table"),
        }
    }
    Ok((tirs, table))
}

fn put_entry(
    Ethernet { tirs, steering, .. }: &mut Ethernet,
    table: u32,
    index: u32,
    entry: Entry,
) -> Outcome {
    find(&mut steering.groups, GROUP, entry.group)?.values.insert((entry.value, index));
    steering.groups.retain(entry.group);
    entry.tirs.iter().for_each(|&tirn| tirs.retain(tirn));
    entry.next_table.into_iter().for_each(|next| steering.tables.retain(next));
    find(&mut steering.tables, TABLE, table)?.entries.insert(index, entry);
    steering.entries += 1;
    DONE
}

fn take_entry(Ethernet { tirs, steering, .. }: &mut Ethernet, table: u32, index: u32) -> Option<()> {
    let entry = steering.tables.get_mut(table)?.entries.remove(&index)?;
    steering.entries -= 1;
    entry.tirs.iter().for_each(|&tirn| tirs.release(tirn));
    entry.next_table.into_iter().for_each(|next| steering.tables.release(next));
    steering.groups.release(entry.group);
    steering.groups.get_mut(entry.group)?.values.remove(&(entry.value, index));
    Some(())
}
