#![no_main]

use hotcell_fuzz::Target;

const NAME: &str = env!("CARGO_BIN_NAME");

libfuzzer_sys::fuzz_target!(
    init: Target::named(NAME).write_seeds(std::env::var_os("HOTCELL_CORPUS")),
    |input: &[u8]| {
        (Target::named(NAME).run)(input);
    }
);
