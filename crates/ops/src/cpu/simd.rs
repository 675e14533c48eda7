//! Sixteen f32 lanes on each instruction set, and the choice among those sets.

use bytemuck::{Pod, cast, cast_slice};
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

/// The widest instruction set that this processor has. `VIVAD_CPU` may name a narrower one.
pub fn isa() -> Isa {
    static ISA: LazyLock<Isa> = LazyLock::new(|| {
        let mut present = vec![Isa::Portable];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            present.insert(0, Isa::Avx2);
            if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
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
        // SAFETY: `isa` returns AVX2 only if the processor has it, with FMA and F16C.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => unsafe { x86::with_avx2(work) },
        Isa::Portable => work(),
    }
}

/// Like [`vectorised`], and binds `$lanes` to the processor's [`Lanes`] type. `$accumulators` is the number of
/// vectors for each row of a tile that fit in its registers.
macro_rules! with_lanes {
    ($lanes:ident, $accumulators:ident => $work:expr) => {
        match $crate::cpu::simd::isa() {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx512 => with_lanes!(@ x86::with_avx512, x86::Avx512, 4, $lanes, $accumulators, $work),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx2 => with_lanes!(@ x86::with_avx2, x86::Avx2, 1, $lanes, $accumulators, $work),
            $crate::cpu::simd::Isa::Portable => with_lanes!(@ portably, Portable, 1, $lanes, $accumulators, $work),
        }
    };
    (@ $($run:ident)::+, $($type:ident)::+, $count:literal, $lanes:ident, $accumulators:ident, $work:expr) => {
        $crate::cpu::simd::$($run)::+(
            #[inline(always)]
            || {
                type $lanes = $crate::cpu::simd::$($type)::+;
                #[allow(dead_code)]
                const $accumulators: usize = $count;
                $work
            },
        )
    };
}
pub(super) use with_lanes;

pub type Portable = [f32; LANES];

pub fn portably<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Whether AVX2 is the widest instruction set in use. With AVX2, int16 matmuls are twice as fast as f32 ones. AVX-512
/// gains nothing from them.
pub fn has_only_avx2() -> bool {
    isa().name() == "avx2"
}

/// Every method needs its instruction set to be present, and a pointer to 16 valid elements.
pub trait Lanes: Copy {
    /// Whether `f32::mul_add` is an instruction here, and not a library call.
    const HAS_FMA: bool;

    /// Prefetches a cache line. The address need not be valid.
    #[inline(always)]
    fn prefetch(_at: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_at.cast())
        }
    }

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
    /// Adds two products of i16 pairs to each lane's i32 sum. This method, `dot_u8_i8` and `to_floats` treat each
    /// lane's bits as integers.
    unsafe fn dot_i16(self, a: Self, b: Self) -> Self;
    /// Adds four products of u8 and i8 to each lane's i32 sum. The sum of each two adjacent products must fit an i16.
    unsafe fn dot_u8_i8(self, unsigned: Self, signed: Self) -> Self;
    unsafe fn to_floats(self) -> Self;
}

/// Writes an implementation of [`Lanes`] without repeating its attributes.
macro_rules! lanes {
    ($type:ty, $fused:expr, { $(fn $name:ident($($arguments:tt)*) $(-> $result:ty)? $body:block)* }) => {
        impl Lanes for $type {
            const HAS_FMA: bool = $fused;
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

#[inline(always)]
fn add_products<A: Pod + Into<i32>, B: Pod + Into<i32>>(sums: Portable, a: Portable, b: Portable) -> Portable {
    std::array::from_fn(|lane| {
        let a: &[A] = cast_slice(&a[lane..=lane]);
        let b: &[B] = cast_slice(&b[lane..=lane]);
        cast(a.iter().zip(b).fold(cast::<_, i32>(sums[lane]), |sum, (&a, &b)| sum.wrapping_add(a.into() * b.into())))
    })
}

lanes!(Portable, cfg!(target_arch = "aarch64"), {
    fn dot_i16(self, a: Self, b: Self) -> Self {
        add_products::<i16, i16>(self, a, b)
    }
    fn dot_u8_i8(self, unsigned: Self, signed: Self) -> Self {
        add_products::<u8, i8>(self, unsigned, signed)
    }
    fn to_floats(self) -> Self {
        self.map(|bits| cast::<_, i32>(bits) as f32)
    }
    fn splat(value: f32) -> Self {
        [value; LANES]
    }
    fn load(from: *const f32) -> Self {
        from.cast::<Self>().read_unaligned()
    }
    fn store(self, to: *mut f32) {
        to.cast::<Self>().write_unaligned(self)
    }
    fn mul(self, other: Self) -> Self {
        std::array::from_fn(|i| self[i] * other[i])
    }
    fn mul_add(self, factor: Self, term: Self) -> Self {
        std::array::from_fn(|i| fma::<Self>(self[i], factor[i], term[i]))
    }
    fn load_f16(from: *const u16) -> Self {
        std::array::from_fn(|i| half::f16::from_bits(*from.add(i)).to_f32())
    }
    fn load_bf16(from: *const u16) -> Self {
        std::array::from_fn(|i| f32::from_bits(u32::from(*from.add(i)) << 16))
    }
    fn load_i8(from: *const i8) -> Self {
        std::array::from_fn(|i| f32::from(*from.add(i)))
    }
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

    #[target_feature(enable = "avx512f,avx512bw,avx2,fma,f16c")]
    pub fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    lanes!(Avx512, true, {
        fn dot_i16(self, a: Self, b: Self) -> Self {
            _mm512_castsi512_ps(_mm512_add_epi32(
                _mm512_castps_si512(self),
                _mm512_madd_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b)),
            ))
        }
        fn dot_u8_i8(self, unsigned: Self, signed: Self) -> Self {
            let twos = _mm512_maddubs_epi16(_mm512_castps_si512(unsigned), _mm512_castps_si512(signed));
            self.dot_i16(_mm512_castsi512_ps(twos), _mm512_castsi512_ps(_mm512_set1_epi16(1)))
        }
        fn to_floats(self) -> Self {
            _mm512_cvtepi32_ps(_mm512_castps_si512(self))
        }
        fn splat(value: f32) -> Self {
            _mm512_set1_ps(value)
        }
        fn load(from: *const f32) -> Self {
            _mm512_loadu_ps(from)
        }
        fn store(self, to: *mut f32) {
            _mm512_storeu_ps(to, self)
        }
        fn mul(self, other: Self) -> Self {
            _mm512_mul_ps(self, other)
        }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            _mm512_fmadd_ps(self, factor, term)
        }
        fn load_f16(from: *const u16) -> Self {
            _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
        }
        fn load_bf16(from: *const u16) -> Self {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        }
        fn load_i8(from: *const i8) -> Self {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        }
        fn load_nibbles(from: *const u8, high: bool) -> Self {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
            _mm512_cvtepi32_ps(if high {
                _mm512_srli_epi32::<4>(bytes)
            } else {
                _mm512_and_si512(bytes, _mm512_set1_epi32(15))
            })
        }
    });

    /// Evaluates an expression for both halves of an [`Avx2`]. It is a macro, because a closure would not inherit the
    /// target features.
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

    lanes!(Avx2, true, {
        fn dot_i16(self, a: Self, b: Self) -> Self {
            halves!(i => _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(self[i]), _mm256_madd_epi16(_mm256_castps_si256(a[i]), _mm256_castps_si256(b[i])))))
        }
        fn dot_u8_i8(self, unsigned: Self, signed: Self) -> Self {
            let twos = halves!(i => _mm256_castsi256_ps(_mm256_maddubs_epi16(_mm256_castps_si256(unsigned[i]), _mm256_castps_si256(signed[i]))));
            self.dot_i16(twos, [_mm256_castsi256_ps(_mm256_set1_epi16(1)); 2])
        }
        fn to_floats(self) -> Self {
            halves!(i => _mm256_cvtepi32_ps(_mm256_castps_si256(self[i])))
        }
        fn splat(value: f32) -> Self {
            [_mm256_set1_ps(value); 2]
        }
        fn load(from: *const f32) -> Self {
            halves!(i => _mm256_loadu_ps(from.add(8 * i)))
        }
        fn store(self, to: *mut f32) {
            halves!(i => _mm256_storeu_ps(to.add(8 * i), self[i]));
        }
        fn mul(self, other: Self) -> Self {
            halves!(i => _mm256_mul_ps(self[i], other[i]))
        }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            halves!(i => _mm256_fmadd_ps(self[i], factor[i], term[i]))
        }
        fn load_f16(from: *const u16) -> Self {
            halves!(i => _mm256_cvtph_ps(_mm_loadu_si128(from.add(8 * i).cast())))
        }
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

#[inline(always)]
pub fn fma<L: Lanes>(a: f32, b: f32, c: f32) -> f32 {
    if L::HAS_FMA { a.mul_add(b, c) } else { a * b + c }
}
