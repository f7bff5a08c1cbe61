//! Answers DNS queries without asking any server. An allowed name gets a synthetic address, from
//! which the proxy later learns which name a connection is for.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use hotcell_protocol::network::NAME_OCTETS;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use crate::{Policy, Rule};

const TTL_SECONDS: u32 = 10;
/// After this many collisions in a row, a new name takes the address of an old one.
const PROBES: u16 = 16;

#[derive(Default)]
pub struct NameTable(HashMap<Ipv4Addr, String>);

impl NameTable {
    /// Addresses come from a hash of the name. So after a restart of the proxy, those that a guest
    /// has cached still work for the names in the rules.
    pub fn of(policy: &Policy) -> Self {
        let mut names = Self::default();
        policy
            .rules
            .iter()
            .filter_map(Rule::exact_name)
            .for_each(|name| _ = names.address_of(name));
        names
    }

    pub fn is_synthetic(address: Ipv4Addr) -> bool {
        address.octets().starts_with(&NAME_OCTETS)
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        self.0.get(&address).cloned()
    }

    pub fn address_of(&mut self, name: &str) -> Ipv4Addr {
        let [high, low, ..] = *blake3::hash(name.as_bytes()).as_bytes();
        let place = |step: u16| {
            let [high, low] = u16::from_be_bytes([high, low]).wrapping_add(step).to_be_bytes();
            Ipv4Addr::new(NAME_OCTETS[0], NAME_OCTETS[1], high, low)
        };
        let free = (0..PROBES)
            .map(place)
            .find(|address| self.0.get(address).is_none_or(|taken| taken == name));
        let address = free.unwrap_or(place(0));
        self.0.insert(address, name.into());
        address
    }
}

pub struct Query<'a> {
    packet: Packet<'a>,
    /// The name in lower case. A byte that is not valid in a host name is written as `\xNN`.
    pub name: String,
    pub wants_address: bool,
}

impl<'a> Query<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        // Accept only one question, no answers and at most an EDNS record, which keeps most hostile
        // input from the parser.
        let [0, 1, 0, 0, 0, 0, 0, 0 | 1] = bytes.get(4..12)? else { return None };
        let packet = Packet::parse(bytes).ok()?;
        let question = packet.questions.first()?;
        let spell = |label: &[u8]| {
            let spell = |byte: &u8| match byte.is_ascii_alphanumeric() || b"-_".contains(byte) {
                true => char::from(byte.to_ascii_lowercase()).to_string(),
                false => format!("\\x{byte:02x}"),
            };
            label.iter().map(spell).collect::<String>()
        };
        let name = question.qname.as_bytes().map(spell).collect::<Vec<_>>().join(".");
        let wants_address = question.qtype == QTYPE::TYPE(TYPE::A);
        let is_query =
            !packet.has_flags(PacketFlag::RESPONSE) && packet.opcode() == OPCODE::StandardQuery;
        is_query.then_some(Self { packet, name, wants_address })
    }

    /// Encodes the reply. Without an address, it says that the name does not exist.
    pub fn answer(self, address: Option<Ipv4Addr>) -> Option<Vec<u8>> {
        let mut reply = Packet::new_reply(self.packet.id());
        reply.set_flags(
            PacketFlag::AUTHORITATIVE_ANSWER
                | PacketFlag::RECURSION_DESIRED
                | PacketFlag::RECURSION_AVAILABLE,
        );
        let question = self.packet.questions.into_iter().next()?;
        match address {
            None => *reply.rcode_mut() = RCODE::NameError,
            Some(address) if self.wants_address => {
                reply.answers.push(ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    TTL_SECONDS,
                    RData::A(address.into()),
                ));
            }
            Some(_) => {}
        }
        reply.questions.push(question);
        reply.build_bytes_vec_compressed().ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const QUERY: &[u8] = b"\x12\x34\x01\x00\0\x01\0\0\0\0\0\x01\x03A.b\x07example\0\0\x01\0\x01\0\0\x29\x04\xd0\0\0\0\0\0\0";

    #[test]
    fn a_dot_within_a_label_makes_no_subdomain() {
        let query = Query::parse(QUERY).unwrap();
        assert_eq!(query.name, r"a\x2eb.example");
        assert!(
            query.answer(Some([198, 19, 1, 2].into())).unwrap().ends_with(&[0, 4, 198, 19, 1, 2])
        );
    }

    #[test]
    fn names_whose_hashes_collide_keep_addresses_of_their_own() {
        let mut names = NameTable::default();
        let all: Vec<_> = (0..2000)
            .map(|number| format!("n{number}.example"))
            .map(|name| (names.address_of(&name), name))
            .collect();
        assert!(all.into_iter().all(|(address, name)| names.name_of(address) == Some(name)));
    }

    proptest! {
        #![proptest_config(crate::cases(20_000))]

        #[test]
        fn a_mutated_query_is_ignored_or_answered_under_its_id(
            changes in vec((0..QUERY.len(), any::<u8>()), 1..5), length in 12..2 * QUERY.len(), tail in vec(any::<u8>(), 0..24),
        ) {
            let mut bytes = [QUERY, &tail].concat();
            changes.into_iter().for_each(|(place, byte)| bytes[place] = byte);
            bytes.truncate(length);
            if let Some(query) = Query::parse(&bytes) {
                prop_assert!(query.name.bytes().all(|byte| byte.is_ascii_graphic()));
                prop_assert!(query.answer(None).is_none_or(|reply| reply[..2] == bytes[..2]));
            }
        }
    }
}
