//! The console window of Windows. Other systems' terminals need none of this.

#[cfg(windows)]
type Task = Box<dyn FnOnce() + Send>;

/// It is locked while its task runs.
#[cfg(windows)]
pub(crate) static LAST_TASK: parking_lot::Mutex<Option<Task>> = parking_lot::Mutex::new(None);

/// Makes the console obey the escape sequences that style text, which it would else print.
pub fn prepare_console() {
    #[cfg(windows)]
    anstyle_query::windows::enable_ansi_colors();
}

/// Runs `task` on a thread of its own if the console is closed. Windows ends the process five
/// seconds later, and [`crate::exit`] waits for the task.
///
/// The latest handler is asked first, so call this after installing any for Ctrl-C.
pub fn before_console_closes(task: impl FnOnce() + Send + 'static) {
    #[cfg(windows)]
    {
        use windows_sys::Win32::System::Console::{CTRL_CLOSE_EVENT, SetConsoleCtrlHandler};

        extern "system" fn handle(event: u32) -> windows_sys::core::BOOL {
            if event != CTRL_CLOSE_EVENT {
                return false.into();
            }
            if let Some(task) = LAST_TASK.lock().take() {
                task();
            }
            // Returning would end the process at once, while another thread may still be saving.
            loop {
                std::thread::park();
            }
        }
        *LAST_TASK.lock() = Some(Box::new(task));
        // SAFETY: the handler is a function, which outlives every call of it.
        unsafe { SetConsoleCtrlHandler(Some(handle), true.into()) };
    }
    #[cfg(not(windows))]
    drop(task);
}
