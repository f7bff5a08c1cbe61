use anyhow::Result;
use signal_hook::iterator::Signals;

/// Calls `cancel` when the first of these signals arrives, and exits on the second.
pub fn on_interrupt(signals: &[i32], cancel: impl FnOnce(i32) + Send + 'static) -> Result<()> {
    let mut signals = Signals::new(signals)?;
    std::thread::spawn(move || {
        let mut signals = signals.forever();
        if let Some(signal) = signals.next() {
            std::thread::spawn(move || cancel(signal));
        }
        if let Some(signal) = signals.next() {
            std::process::exit(128 + signal);
        }
    });
    Ok(())
}
