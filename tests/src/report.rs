//! What the simulator holds against its caller, and the one-line form that crosses the C boundary.

use std::fmt;

macro_rules! finding {
    ($(#[$doc:meta])* $name:ident, $kind:ident { $($(#[$variant_doc:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $name {
            /// Its kind.
            pub kind: $kind,
            /// The particulars, for people.
            pub message: String,
        }

        #[doc = concat!("The kind of a [`", stringify!($name), "`].")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $kind {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            pub(crate) fn parse(line: &str) -> Option<Self> {
                let (kind, message) = line.split_once(": ")?;
                let kind = match kind {
                    $(stringify!($variant) => $kind::$variant,)*
                    _ => return None,
                };
                Some(Self { kind, message: message.into() })
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:?}: {}", self.kind, self.message)
            }
        }
    };
}

finding! {
    /// A misuse that a real driver may let pass, or punish only now and then.
    Violation, ViolationKind {
        /// Memory was freed or unregistered while unfinished work used it, or before a graph that uses it was launched.
        ReleasedInFlight,
        /// Memory was freed or unregistered twice, or after its context went.
        DoubleFree,
        /// A destroyed stream, event, module or context was used, or a context released too often.
        DestroyedHandle,
        /// The host changed the source of a copy before the copy ran.
        SourceChanged,
        /// The real driver would never have returned from this call.
        WouldHang,
    }
}

finding! {
    /// Something that was created and not released.
    Leak, LeakKind {
        /// From `cuMemHostAlloc` or its kin.
        HostAllocation,
        /// From `cuMemHostRegister` or `cudaHostRegister`.
        Registration,
        /// Device or managed memory.
        DeviceMemory,
        /// A stream.
        Stream,
        /// An event.
        Event,
        /// A reference to a primary context, or a context from `cuCtxCreate`.
        Context,
        /// A graph, executable or not.
        Graph,
    }
}
