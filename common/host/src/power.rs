//! Power saving, on the systems that take a busy machine without a user for an idle one.

/// Keeps macOS and Windows from idle sleep until the process ends, and Windows from slowing it when
/// its window is out of sight. The display still sleeps, and closing a lid still works.
///
/// Call it on the main thread, since Windows forgets the request when its thread ends.
pub fn stay_awake() {
    #[cfg(target_os = "macos")]
    {
        use std::process::{Command, Stdio};

        let mut caffeinate = Command::new("/usr/bin/caffeinate");
        caffeinate.args(["-i", "-w", &std::process::id().to_string()]);
        caffeinate.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        if let Err(error) = caffeinate.spawn() {
            tracing::warn!("this Mac may sleep while coli works: cannot start caffeinate: {error}");
        }
    }
    #[cfg(windows)]
    {
        use windows_sys::Win32::System::Power::{
            ES_CONTINUOUS, ES_SYSTEM_REQUIRED, SetThreadExecutionState,
        };
        use windows_sys::Win32::System::Threading::{
            GetCurrentProcess, PROCESS_POWER_THROTTLING_CURRENT_VERSION,
            PROCESS_POWER_THROTTLING_EXECUTION_SPEED, PROCESS_POWER_THROTTLING_STATE,
            ProcessPowerThrottling, SetProcessInformation,
        };

        let full_speed = PROCESS_POWER_THROTTLING_STATE {
            Version: PROCESS_POWER_THROTTLING_CURRENT_VERSION,
            ControlMask: PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
            StateMask: 0,
        };
        let (setting, size) = ((&raw const full_speed).cast(), size_of_val(&full_speed) as u32);
        // SAFETY: the second call reads `size` bytes of `full_speed`. A refusal changes nothing.
        unsafe {
            SetThreadExecutionState(ES_CONTINUOUS | ES_SYSTEM_REQUIRED);
            SetProcessInformation(GetCurrentProcess(), ProcessPowerThrottling, setting, size);
        }
    }
}
