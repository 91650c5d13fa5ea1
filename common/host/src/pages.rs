//! Memory that is reserved in large runs, for huge pages, and given back piece by piece.

use std::io;
use std::ops::{Deref, DerefMut};

/// Zeroed, page-aligned bytes that go back to the system when dropped.
pub struct Pages {
    piece: os::Piece,
    is_placed: bool,
}

impl Pages {
    /// `count` pieces of `len` bytes that lie side by side, so that even pieces smaller than a
    /// huge page get them. They take no memory until they are touched.
    pub fn adjacent(count: usize, len: usize) -> io::Result<Vec<Self>> {
        Ok(os::pieces(count, len)?
            .into_iter()
            .map(|piece| Self { piece, is_placed: false })
            .collect())
    }

    /// Spreads the piece over the memory nodes; see [`crate::place`]. Call it before each filling:
    /// only the first call does anything.
    pub fn place(&mut self) {
        if !std::mem::replace(&mut self.is_placed, true) {
            crate::place(&mut self.piece);
        }
    }

    /// Changes its length and keeps the pages that both lengths have, where the system can do that.
    /// Otherwise it stays as it is.
    pub fn try_resize(&mut self, len: usize) -> bool {
        os::try_resize(&mut self.piece, len)
    }

    /// The memory that a piece of `len` bytes takes.
    pub fn footprint(len: usize) -> usize {
        len.max(1).next_multiple_of(os::page_size())
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.piece
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.piece
    }
}

#[cfg(unix)]
mod os {
    use super::{Deref, DerefMut, Pages, io};

    /// Sole owner of some whole pages of a mapping. Unmapping them, unlike discarding their
    /// contents, keeps the kernel from filling the gap again to restore a huge page.
    pub struct Piece(&'static mut [u8]);

    pub fn page_size() -> usize {
        // SAFETY: `sysconf` has no preconditions.
        unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    pub fn pieces(count: usize, len: usize) -> io::Result<Vec<Piece>> {
        let stride = Pages::footprint(len);
        let total = stride.checked_mul(count).ok_or(io::ErrorKind::OutOfMemory)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: a new anonymous mapping disturbs no other memory.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), total, access, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: these bytes are mapped and zeroed. The slice is split among the pieces below,
        // which lend their parts out for no longer than they live.
        let all = unsafe { std::slice::from_raw_parts_mut(start.cast::<u8>(), total) };
        crate::prepare_resident(all);
        Ok(all.chunks_mut(stride).map(|pages| Piece(&mut pages[..len])).collect())
    }

    #[cfg(target_os = "linux")]
    pub fn try_resize(piece: &mut Piece, len: usize) -> bool {
        let old = std::ptr::from_mut(std::mem::take(&mut piece.0));
        let [from, to] = [old.len(), len].map(Pages::footprint);
        // SAFETY: no other piece shares these pages, and nothing borrows them during the call.
        let start = unsafe { libc::mremap(old.cast(), from, to, libc::MREMAP_MAYMOVE) };
        let is_done = start != libc::MAP_FAILED;
        let own = if is_done { std::ptr::slice_from_raw_parts_mut(start.cast(), len) } else { old };
        // SAFETY: these bytes are mapped, and a call that fails leaves the old ones so.
        piece.0 = unsafe { &mut *own };
        is_done
    }

    #[cfg(not(target_os = "linux"))]
    pub fn try_resize(_: &mut Piece, _: usize) -> bool {
        false
    }

    impl Drop for Piece {
        fn drop(&mut self) {
            let bytes = std::mem::take(&mut self.0);
            let (start, len) = (bytes.as_mut_ptr(), Pages::footprint(bytes.len()));
            // SAFETY: no other piece shares these pages, and nothing borrows them any more.
            unsafe { libc::munmap(start.cast(), len) };
        }
    }

    impl Deref for Piece {
        type Target = [u8];

        fn deref(&self) -> &[u8] {
            self.0
        }
    }

    impl DerefMut for Piece {
        fn deref_mut(&mut self) -> &mut [u8] {
            self.0
        }
    }
}

/// Windows releases only whole mappings, and has no transparent huge pages to gain.
#[cfg(windows)]
mod os {
    pub type Piece = memmap2::MmapMut;

    pub fn page_size() -> usize {
        4096
    }

    pub fn pieces(count: usize, len: usize) -> std::io::Result<Vec<Piece>> {
        (0..count).map(|_| Piece::map_anon(len)).collect()
    }

    pub fn try_resize(_: &mut Piece, _: usize) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_aligned_and_outlive_their_neighbours() {
        let mut pieces = Pages::adjacent(5, 700_001).unwrap();
        for (index, piece) in pieces.iter_mut().enumerate() {
            assert!(piece.as_ptr().addr().is_multiple_of(4096) && **piece == vec![0; 700_001]);
            piece.fill(index as u8);
        }
        pieces.retain(|piece| piece[0] % 2 == 1);
        assert!(*pieces[0] == vec![1; 700_001] && *pieces[1] == vec![3; 700_001]);
    }
}
