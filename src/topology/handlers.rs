//! `Read` and `Write`, sent to the actor's address.

use std::sync::Arc;

use actix::{
    Context, Handler,
    dev::{MessageResponse, OneshotSender},
};

use super::TopologyActor;
use crate::{
    config::Options,
    delivery::{CallResult, ReplyTarget},
    message::{Message, MessageOrigin, Read, Write},
    pool::Dispatcher,
};

/// Passes a message to a pool together with its reply channel, so that the pool answers the sender
/// directly and no future waits in between.
pub struct Forward {
    dispatcher: Arc<Dispatcher>,
    message: Message,
    origin: MessageOrigin,
}

impl<M: actix::Message<Result = CallResult>> MessageResponse<TopologyActor, M> for Forward {
    fn handle(mut self, _: &mut Context<TopologyActor>, sender: Option<OneshotSender<CallResult>>) {
        let target = sender.map_or(ReplyTarget::Detached, ReplyTarget::Actor);
        self.message.creator = Some(self.origin.task);
        self.origin
            .span
            .run_inside(|| self.dispatcher.submit(self.message, &Options::new(), target));
    }
}

impl Handler<Read> for TopologyActor {
    type Result = Forward;

    fn handle(&mut self, Read { message, origin }: Read, _: &mut Context<Self>) -> Forward {
        Forward { dispatcher: Arc::clone(&self.dispatcher), message, origin }
    }
}

impl Handler<Write> for TopologyActor {
    type Result = Forward;

    fn handle(&mut self, Write { message, origin }: Write, _: &mut Context<Self>) -> Forward {
        Forward { dispatcher: Arc::clone(&self.dispatcher), message, origin }
    }
}
