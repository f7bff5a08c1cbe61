//! Checks a ledger against the head that its receipt signed.

use std::io;

use hotcell_evidence::Unverified;
use hotcell_evidence::ledger::Head;
use hotcell_evidence::receipt::Statement;

pub fn check_ledger(statement: &Statement, ledger: impl io::Read) -> Result<(), Unverified> {
    let head = hotcell_evidence::ledger::verify(ledger, statement.owner())?;
    match serde_json::from_value::<Head>(statement.predicate["ledger"].clone()) {
        Ok(signed) if signed == head => Ok(()),
        _ => Err(Unverified("the ledger does not end where the receipt says".into())),
    }
}
