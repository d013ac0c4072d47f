//! Carries the sender's span with a message to the actor's thread.

#[cfg(feature = "tracing")]
use tracing::{Level, Span, dispatcher, level_filters};

/// The span in which a message was created. Empty without the `tracing` feature.
#[derive(Clone, Debug, Default)]
pub(crate) struct ParentSpan {
    #[cfg(feature = "tracing")]
    span: Option<Box<Span>>,
}

/// Whether any subscriber accepts a call's span. Without one, this load is all that a call costs.
#[cfg(feature = "tracing")]
#[inline]
pub(crate) fn is_tracing_enabled() -> bool {
    Level::INFO <= level_filters::STATIC_MAX_LEVEL
        && Level::INFO <= level_filters::LevelFilter::current()
}

impl ParentSpan {
    #[inline]
    pub(super) fn capture() -> Self {
        Self {
            #[cfg(feature = "tracing")]
            span: is_tracing_enabled().then(|| Box::new(Span::current())),
        }
    }

    /// Calls `function` inside the span, and with the span's subscriber as the default.
    pub(crate) fn run_inside(self, function: impl FnOnce()) {
        #[cfg(feature = "tracing")]
        if let Some(span) = self.span
            && let Some(subscriber) = span.with_subscriber(|(_, subscriber)| subscriber.clone())
        {
            return dispatcher::with_default(&subscriber, || span.in_scope(function));
        }
        function();
    }
}
