"""Training with an unlabelled target."""

from common.config.adaptation import POST_TRAINING_METHODS
from common.data.splits import LABELLED
from common.methods.adaptation.auto import adapt_trained_model
from common.methods.adaptation.class_names import add_class_names
from common.methods.adaptation.open_domain import train_open_domain
from common.methods.adaptation.phases import add_target_terms, create_labelled_phase
from common.methods.adaptation.source_model import is_trained_on_source
from common.model.model import Model
from common.preparation.defaults.series import needs_gradient_steps
from common.preparation.job import Job
from common.training.trainer import Trainer
from common.utils.console import log


def train_with_adaptation(job: Job, trainer: Trainer) -> Model:
    """Trains with the loss terms of `config.adapt`, then applies the post-training methods."""
    adapt, model = job.config.adapt, job.model
    if adapt.is_open_domain:
        return train_open_domain(job, trainer)
    is_post_training = adapt.method in POST_TRAINING_METHODS
    if not needs_gradient_steps(job.config):  # the heads were fitted in closed form
        named = add_class_names(job, trainer)
        return adapt_trained_model(job, trainer, named.model, named.name_weights) if is_post_training else named.model
    # A refit uses the labelled target rows itself.
    if adapt.trains_on_target or not is_trained_on_source(job) or (LABELLED in job.splits and not is_post_training):
        model = trainer.fit(model, add_target_terms(job, model, create_labelled_phase(job)))
    else:
        log.info(f"{job.config.model} is trained already.")
    return adapt_trained_model(job, trainer, model) if is_post_training else model
