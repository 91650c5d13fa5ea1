//! What macOS tells of its cores.

/// The physical cores of one performance level, of which 0 is the fastest.
pub(super) fn cores_at_level(level: usize) -> Option<usize> {
    let name = std::ffi::CString::new(format!("hw.perflevel{level}.physicalcpu")).ok()?;
    let (mut cores, mut size) = (0_i32, size_of::<i32>());
    // SAFETY: the call writes at most `size` bytes into `cores`.
    let status = unsafe {
        libc::sysctlbyname(
            name.as_ptr(),
            (&raw mut cores).cast(),
            &mut size,
            std::ptr::null_mut(),
            0,
        )
    };
    (status == 0 && cores > 0).then_some(cores as usize)
}
