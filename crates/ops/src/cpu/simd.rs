//! Sixteen f32 lanes on each instruction set, and the choice among those sets.

use std::sync::LazyLock;

pub const LANES: usize = 16;

#[derive(Clone, Copy)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Isa {
    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        }
    }
}

/// The widest set that this processor has. `VIVAD_CPU` may name a narrower one.
pub fn isa() -> Isa {
    static ISA: LazyLock<Isa> = LazyLock::new(|| {
        let mut present = vec![Isa::Portable];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            present.insert(0, Isa::Avx2);
            if is_x86_feature_detected!("avx512f") {
                present.insert(0, Isa::Avx512);
            }
        }
        let wanted = std::env::var("VIVAD_CPU").unwrap_or_default();
        present.retain(|isa| isa.name() == wanted || !["avx2", "portable"].contains(&wanted.as_str()));
        present.first().copied().unwrap_or(Isa::Portable)
    });
    *ISA
}

/// Runs `work` compiled for this processor. It and all that it calls must be `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    match isa() {
        // SAFETY: `isa` returns only what the processor has.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => unsafe { x86::with_avx512(work) },
        // SAFETY: likewise.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => unsafe { x86::with_avx2(work) },
        Isa::Portable => work(),
    }
}

/// Every method needs its instruction set to be present, and a pointer to 16 valid elements.
pub trait Lanes: Copy {
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self;
    unsafe fn load_f16(from: *const u16) -> Self;
    unsafe fn load_bf16(from: *const u16) -> Self;
    unsafe fn load_i8(from: *const i8) -> Self;
    /// The high or the low four bits of each byte.
    unsafe fn load_nibbles(from: *const u8, high: bool) -> Self;
}

/// Writes an implementation of [`Lanes`] without repeating its attributes.
macro_rules! lanes {
    ($type:ty { $(fn $name:ident($($arguments:tt)*) $(-> $result:ty)? $body:block)* }) => {
        impl Lanes for $type {
            $(
                #[inline(always)]
                #[allow(unused_unsafe)]
                unsafe fn $name($($arguments)*) $(-> $result)? {
                    // SAFETY: the trait's conditions are the caller's to keep.
                    unsafe { $body }
                }
            )*
        }
    };
}

lanes!([f32; LANES] {
    fn splat(value: f32) -> Self { [value; LANES] }
    fn load(from: *const f32) -> Self { from.cast::<Self>().read_unaligned() }
    fn store(self, to: *mut f32) { to.cast::<Self>().write_unaligned(self) }
    fn mul(self, other: Self) -> Self { std::array::from_fn(|i| self[i] * other[i]) }
    fn mul_add(self, factor: Self, term: Self) -> Self { std::array::from_fn(|i| super::math::fma(self[i], factor[i], term[i])) }
    fn load_f16(from: *const u16) -> Self { std::array::from_fn(|i| half::f16::from_bits(*from.add(i)).to_f32()) }
    fn load_bf16(from: *const u16) -> Self { std::array::from_fn(|i| f32::from_bits(u32::from(*from.add(i)) << 16)) }
    fn load_i8(from: *const i8) -> Self { std::array::from_fn(|i| f32::from(*from.add(i))) }
    fn load_nibbles(from: *const u8, high: bool) -> Self {
        std::array::from_fn(|i| f32::from(if high { *from.add(i) >> 4 } else { *from.add(i) & 15 }))
    }
});

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use super::Lanes;
    use std::arch::x86_64::*;

    pub type Avx512 = __m512;
    pub type Avx2 = [__m256; 2];

    #[target_feature(enable = "avx512f,avx2,fma,f16c")]
    pub fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    lanes!(Avx512 {
        fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
        fn load(from: *const f32) -> Self { _mm512_loadu_ps(from) }
        fn store(self, to: *mut f32) { _mm512_storeu_ps(to, self) }
        fn mul(self, other: Self) -> Self { _mm512_mul_ps(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm512_fmadd_ps(self, factor, term) }
        fn load_f16(from: *const u16) -> Self { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn load_bf16(from: *const u16) -> Self {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        }
        fn load_i8(from: *const i8) -> Self { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
        fn load_nibbles(from: *const u8, high: bool) -> Self {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
            _mm512_cvtepi32_ps(if high { _mm512_srli_epi32::<4>(bytes) } else { _mm512_and_si512(bytes, _mm512_set1_epi32(15)) })
        }
    });

    /// Both halves of an [`Avx2`]. A closure would not inherit the instruction set.
    macro_rules! halves {
        ($i:ident => $half:expr) => {
            [
                {
                    let $i = 0;
                    $half
                },
                {
                    let $i = 1;
                    $half
                },
            ]
        };
    }

    lanes!(Avx2 {
        fn splat(value: f32) -> Self { [_mm256_set1_ps(value); 2] }
        fn load(from: *const f32) -> Self { halves!(i => _mm256_loadu_ps(from.add(8 * i))) }
        fn store(self, to: *mut f32) { halves!(i => _mm256_storeu_ps(to.add(8 * i), self[i])); }
        fn mul(self, other: Self) -> Self { halves!(i => _mm256_mul_ps(self[i], other[i])) }
        fn mul_add(self, factor: Self, term: Self) -> Self { halves!(i => _mm256_fmadd_ps(self[i], factor[i], term[i])) }
        fn load_f16(from: *const u16) -> Self { halves!(i => _mm256_cvtph_ps(_mm_loadu_si128(from.add(8 * i).cast()))) }
        fn load_bf16(from: *const u16) -> Self {
            halves!(i => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.add(8 * i).cast())))))
        }
        fn load_i8(from: *const i8) -> Self {
            halves!(i => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.add(8 * i).cast()))))
        }
        fn load_nibbles(from: *const u8, high: bool) -> Self {
            halves!(i => {
                let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.add(8 * i).cast()));
                _mm256_cvtepi32_ps(if high { _mm256_srli_epi32::<4>(bytes) } else { _mm256_and_si256(bytes, _mm256_set1_epi32(15)) })
            })
        }
    });
}
