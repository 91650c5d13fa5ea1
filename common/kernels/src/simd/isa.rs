//! The vector operations from which the kernels for every instruction set are written.

use crate::format::Element;

/// How an instruction set multiplies bytes. Activations are always signed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "each architecture has only some of these")]
pub(super) enum Dot {
    /// Unsigned codes, with two 16-bit sums in each lane. Each pair of products must fit one.
    Pairs,
    /// Unsigned codes, with one 32-bit sum in each lane.
    Unsigned,
    /// Signed codes, with one 32-bit sum in each lane.
    Signed,
}

/// An instruction set. Each lane of its vectors has 32 bits, and belongs to one row of a panel.
///
/// # Safety
/// Every function needs a CPU with the set's features, and a pointer must be valid for one item
/// for each lane. To be fast, the caller must be inlined into [`Isa::enter`].
pub(super) trait Isa: Copy + 'static {
    type Vector: Copy;
    const LANES: usize = size_of::<Self::Vector>() / 4;
    const DOT: Dot;

    /// Runs `work`, compiled for this set. Mark the closure `#[inline(always)]`.
    unsafe fn enter(work: impl FnOnce());

    /// A hint, whose address may be anything.
    unsafe fn prefetch(_at: *const u8) {}

    unsafe fn splat(word: u32) -> Self::Vector;
    /// Loads each lane from `table`, by an index that lies four bytes after the last lane's. Plain
    /// loads beat gather instructions for this.
    unsafe fn gather(table: *const u32, indices: *const impl Into<usize>) -> Self::Vector;
    /// Loads a signed byte into each lane.
    unsafe fn bytes(at: *const u8) -> Self::Vector;
    /// Loads an element into each lane, as an f32.
    unsafe fn floats(element: Element, at: *const u8) -> Self::Vector;

    #[inline(always)]
    unsafe fn load(at: *const u8) -> Self::Vector {
        // SAFETY: the caller's promise is passed on.
        unsafe { at.cast::<Self::Vector>().read_unaligned() }
    }

    unsafe fn and(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn or(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn xor(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn shift_left(a: Self::Vector, bits: usize) -> Self::Vector;
    unsafe fn shift_right(a: Self::Vector, bits: usize) -> Self::Vector;
    /// Replaces each byte, which is below 16, with that entry of the table.
    unsafe fn look_up(table: &[i8; 16], codes: Self::Vector) -> Self::Vector;

    /// Adds to each lane the products of its four codes and its four activations; see [`Dot`].
    unsafe fn dot(sum: Self::Vector, codes: Self::Vector, input: Self::Vector) -> Self::Vector;

    /// With [`Dot::Pairs`], adds both 16-bit sums of each lane to a 32-bit one.
    unsafe fn add_pairs(_sum: Self::Vector, _pairs: Self::Vector) -> Self::Vector {
        unreachable!("this set has no pairs of sums")
    }

    /// With [`Dot::Pairs`], the pairs of products of signed codes.
    unsafe fn signed_pairs(_codes: Self::Vector, _input: Self::Vector) -> Self::Vector {
        unreachable!("this set has no pairs of sums")
    }

    unsafe fn to_float(integers: Self::Vector) -> Self::Vector;
    unsafe fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once.
    unsafe fn fma(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
}

/// One lane of [`Isa::gather`]. Volatile loads stay in order, so no index waits in a register.
///
/// # Safety
/// The lane's index must be readable, and its entry too.
#[inline(always)]
pub(super) unsafe fn entry(
    table: *const u32,
    indices: *const impl Into<usize>,
    lane: usize,
) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { table.add(indices.byte_add(4 * lane).read_volatile().into()).read_volatile() }
}

/// Defines functions of [`Isa`] whose bodies are intrinsics.
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name($($argument: $kind),*) $(-> $result)? {
            // SAFETY: the caller promises the CPU's features, and that its pointers are valid.
            unsafe { $body }
        }
    )*};
}
pub(super) use operations;
