"""The numbers that steer a search. They change how good its result is, and never whether that result is measured right.

Most were chosen by trial on two CPU cores, with ResNet-18 on photos of flowers, DistilBERT and MiniLM on Banking77,
and SmolLM2-135M on WikiText-2.
A "budget fraction" is a fraction of the minutes that the user gave.
"""

# Timing files

TIMING_SECONDS = 1.5
TIMING_BUDGET_FRACTION = 1 / 600  # so that a short search times for less than TIMING_SECONDS
FINAL_TIMING_FACTOR = 4  # the last timing is this many times longer
TURN_SECONDS = 0.025  # for one file, before the next one takes its turn. Its first calls still fill the caches
NEAR_TARGET = 1.3  # a latency within this factor of its target is timed again
REPEATED_TIMINGS = 4
FEWEST_TURNS = 3
TIMED_BATCHES = 8  # over which a latency is the mean, if the inputs vary in length
CLEAR_GAIN = 0.97  # a file counts as better than another if it needs at most this fraction of its cost

# Timing single layers

LAYER_TIMING_MS = 5  # the time to spend on one layer, within the limits on its turns
MOST_LAYER_TURNS = 12
REFERENCE_LAYER_TURNS = 50
LEAST_LAYER_FRACTION = 0.05  # of a layer's time that remains when the overhead of a call is subtracted

# TensorRT. The three speeds are guesses for a small GPU, which were never measured. They only rank the cuts.

GPU_LAUNCH_MS = 0.005  # for any layer, however small
GPU_FLOAT_MACS_PER_MS = 4e9
GPU_INT8_MACS_PER_MS = 2e10
KEPT_ENGINES = 8
SMOOTHING_EXPONENT = 0.75  # with 1, all of an outlier channel's excess would move into the weights

# Timing a language model

GENERATION_TIMING_FACTOR = 3  # the files cannot take turns, so each is timed for this many times longer
TIMED_PROMPT_TOKENS = 8
FEWEST_TIMED_TOKENS = 4
MOST_TIMED_TOKENS = 32
MOST_GENERATIONS = 9

# Scoring

SCORING_BUDGET_FRACTION = 0.2  # the most that the original's own scores may take
FEWEST_SCORED_EXAMPLES = 100
VALIDATION_FRACTION = 2 / 3  # of the images that there is time to score
VIEWS_FRACTION = 1 / 3  # of those images, for the shifted views of the validation images
ENOUGH_SCORED_VIEWS = 2500
RARE_CLASS_VIEWS = 200  # enough views of a rare class's images
SCORING_BATCH = 2
TEXT_SCORING_BUDGET_FRACTION = 0.015  # for one file on one split
FEWEST_SCORED_WINDOWS = 2
ENOUGH_SCORED_WINDOWS = 8
MOST_SCORED_WINDOWS = 32

# Dividing the time of a pruning search

SPEED_TEST_BATCHES = (2, 8, 32)  # the batch sizes at which the original's forward pass is timed
SPEED_TEST_SECONDS = 0.1  # after a batch that takes longer, no larger one is tried
USUAL_ROUNDS = 7
ROUND_IN_EVALUATIONS = 5  # a usual round lasts at least as long as this many evaluations of a candidate
SHORTEST_ROUND_IN_EVALUATIONS = 2.5
TRAINING_BUDGET_FRACTION = 0.7  # times the forward passes that fit the budget, this estimates the examples trained on
PRUNING_ROUND_FRACTION = 0.25  # of a round, for ranking its cuts
PROBE_BUDGET_FRACTION = 0.03  # for trying every cut once
SITES_PER_LAYER = 2  # an estimate, before the passes have listed them
FIRST_QUANTIZATION_BUDGET_FRACTION = 0.2
QUANTIZATION_BUDGET_FRACTION = 0.1
OVERRUN_BUDGET_FRACTION = 0.1  # work that is under way may run over the budget by this much
REPORT_BUDGET_FRACTION = 0.02
REPORT_SECONDS = 3
FINAL_TIMING_CALLS = 6  # the least calls of each file in the last timing

# A slow network needs its few training steps more, and each of its examples takes much memory.
SLOW_EXAMPLE_SECONDS = 0.025
VERY_SLOW_EXAMPLE_SECONDS = 0.1
TRAINING_BATCH = 32
SLOW_TRAINING_BATCH = 16
VERY_SLOW_TRAINING_BATCH = 8
SMALLEST_PROBE_BATCH = 8
VERY_SLOW_PROBE_BATCH = 4

# Planning the rounds. A "kept" number is the fraction of the cost that remains after a round.

USUAL_DAMAGE = 0.05  # the fraction of the network's information that a round may cost, for a limit of one point
MOST_DAMAGE_FACTOR = 4  # for a higher limit
EASY_DAMAGE_FACTOR = 2  # when the last round stayed well within the limit
EASY_STANDARD_ERRORS = 2  # the margin that counts as well within the limit
AMPLE_EXAMPLES = 200_000  # with less training than this, less damage can be repaired
REPAIR_EXPONENT = 0.35
# Layers' times do not quite add up to the file's, a near miss costs a whole round, and timings vary by a tenth.
TARGET_OVERSHOOT = 1.15
LEAST_TARGET_OVERSHOOT = 1.01  # if more would cost too much
KEPT_BY_FIRST_ROUND = 0.6  # the least, for a target's sake and whatever the damage
KEPT_BY_LAST_ROUND = 0.4
KEPT_BY_DEEPEST_ROUND = 0.3
# A small text encoder learns so much faster that its first round goes all the way to a target, or else very far.
KEPT_BY_JUMP_TO_TARGET = 0.02
KEPT_BY_JUMP = 0.15
KEPT_AFTER_FAILURE = 0.75
KEPT_BY_MILD_ROUND = 0.85
KEPT_BY_SLIGHTEST_ROUND = 0.92
PART_WAY_EXPONENT = 0.6  # a round towards a distant target goes a little over half of the way, on a log scale
FURTHER_TRAINING_FACTOR = 1.5  # further training must outlast what came before it, to show anything
SHORTEST_LAST_ROUND = 0.6  # of a usual round. Less time than this joins the round before
ROUNDS_FOR_ANOTHER_CUT = 3  # that must be left, to cut a network that is over the limit already
UNSECURED_TIME_FRACTION = 0.5  # of the time that is left, the most for one training while no cut has been accepted
FURTHER_CUT_DROP_FACTOR = 2
MOST_TRAININGS_AFTER_A_CUT = 4
RECOVERY_EXPONENT = 0.5  # a drop is expected to fall with this power of the training time
RECOVERY_TIME_FRACTION = 0.7  # of the time that is left, which would be spent on training

# Choosing cuts

TEMPERATURE = 4.0  # softer probabilities make every example informative, and not only the doubtful ones
SAMPLE_BATCHES = 5  # one for trying cuts, and the rest for fitting them
MOST_PRUNING_STAGES = 5
LEAST_KEPT_IN_A_STAGE = 0.7  # after cutting so much, the remaining cuts are scored again
STATISTICS_IN_FORWARD_PASSES = 8  # the time that the layers' statistics take, for each batch
DEEP_CUT_EXPONENT = 1.5  # beyond the depth that was tried, harm grows faster than the layer's error
KEPT_CHANNEL_FRACTIONS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
RANK_FRACTIONS = (0.625, 0.5, 0.375, 0.25)  # of the layer's weights for an SVD, and of its channels for Tucker-2
MOST_FACTORED_WEIGHTS = 0.8  # of the layer's own
LEAST_FACTORED_WIDTH = 2  # of a layer's inputs and outputs, in units of the runtime's channel multiple
ELIMINATION_STEPS = 32  # the saliencies are computed again after at most 1 / 32 of a group's channels are removed
SIDE_FRACTIONS = (7 / 8, 6 / 8, 5 / 8, 4 / 8)  # of the image's height and width
SMALLEST_SIDE = 16  # in pixels
SMALL_IMAGE_SIDE = 64  # an image counts as small up to this side
SMALL_SIDE_MULTIPLE = 4  # to which a small image's new sides are rounded
LARGE_SIDE_MULTIPLE = 16
RESOLUTION_PROBE_EXAMPLES = 32  # one such cut changes every layer, so it must not depend on a few images
# The harm that remains after distillation, beside that of a cut which comes with a repair by least squares.
UNREPAIRED_HARM = 0.5
SMALL_IMAGE_HARM = 2  # distillation cannot bring back the detail of an image that was small to begin with

# Cutting a text encoder

ENCODER_SAMPLE_BATCHES = 12  # for fitting its cuts. A text has far fewer tokens than an image has pixels
FEED_FORWARD_RATIO = 2  # to the hidden size
HIDDEN_SIZE_PER_LAYER = 128  # an encoder that is deeper than this allows loses a layer, and any other some width
LEAST_HIDDEN_SIZE_OF_TWO_LAYERS = 128
LEAST_HIDDEN_SIZE = 64
KEPT_BY_A_SHAPE_STEP = 0.92  # of a width
MOST_PROJECTED_TOKENS = 8192  # from which the principal components are taken
WIDENING_RIDGE = 0.01

# The layers' statistics

STATISTICS_ROWS_PER_BATCH = 2048  # the pixels or tokens that are sampled from a layer's input
MOST_CORRELATED_INPUTS = 4096  # a layer with more gets only the diagonal of its moments
# The ridge on each diagonal entry of the moments is the sum of four terms.
MOMENT_RIDGE = 0.01  # of the entry
FEW_ROWS_RIDGE = 0.05  # of the entry, times the number of inputs for each sampled row
MEDIAN_MOMENT_RIDGE = 1e-3  # of the median entry, for inputs that are always zero
MEAN_MOMENT_RIDGE = 1e-8  # of the mean entry, in case most inputs are
LEAST_FISHER_FRACTION = 0.01  # of a layer's mean Fisher information, which is added to that of each output

# Distillation

SPEED_TEST_STEPS = (3, 16)
LONGEST_SPEED_TEST_SECONDS = 8
TEACHER_TIME_FRACTION = 0.3  # the most of a training's time that goes on the teacher's outputs
MOST_CACHED_VALUES = 2**27  # of the teacher's outputs
# AdamW's steps do not grow with the weights, so the learning rate is a fraction of their typical size.
RATE_WITH_BATCHNORM = 0.005
RATE_WITHOUT_BATCHNORM = 0.002
ENCODER_RATE_TIMES_WIDTH = 0.3  # a text encoder's learning rate falls with its hidden size
HIGHEST_ENCODER_RATE = 2e-3
SETTLING_STEPS = 300  # without BatchNorm, a shorter training takes a lower rate, or it ends further from its teacher
FURTHER_TRAINING_RATE_FACTOR = 0.6
SMALLEST_WEIGHT_SIZE = 1e-3
ADAMW_BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.01
WARMUP_FRACTION = 0.05  # of the steps
MOST_AVERAGED_STEPS = 50  # a moving average of the weights steadies BatchNorm's statistics
AVERAGED_FRACTION = 0.1
FEATURE_LOSS_WEIGHT = 4
LABEL_LOSS_WEIGHT = 2
OUTPUT_LOSS_WEIGHT = 8
LEAST_LABEL_PROBABILITY = 0.01  # a label that the teacher gives less is ignored
MOST_FEATURES = 256  # the principal components of the teacher's features that the student learns
FEATURE_SAMPLE_VIEWS = 4096  # for the teacher's principal components
MOST_FITTING_VIEWS = 384  # for the first map from the student's features to those
FITTING_VIEWS_FRACTION = 0.1
FITTING_RIDGE = 0.1  # of the mean squared feature
MOST_SHIFT = 1 / 8  # of an image's side
MOST_ZOOM = 0.3
MOST_ASPECT_CHANGE = 0.2  # of the zoom
MIXED_FRACTION = 0.5  # of the views
MOST_BLEND = 0.5  # the weight of the second image in mixup

# Texts

SCORING_TEXT_BATCH = 16
MOST_STORED_TEXTS = 10_000  # among which a text's nearest neighbour is searched
POINTS_PER_SQUARED_DOUBLING = 2.0  # of the nearest neighbour's rank: the drop without labels is then like that with
MOST_TRAINING_TEXTS = 200_000
TRAINING_TOKENS_PER_TEXT = 24  # times the batch size, this is the number of tokens in a training batch
FEWEST_TEXTS_IN_A_BATCH = 4
MOST_CORRECTED_TOKENS = 4096  # the most frequent, whose rows in the embedding table are trained one by one
SIMILAR_TOKENS = 8  # the nearest in the embedding table, which may replace a token
# The probabilities with which each token of an altered text is left out or replaced.
DROPPED_TOKENS = 0.08
SIMILAR_REPLACEMENTS = 0.12
FREQUENT_REPLACEMENTS = 0.04  # by a token from any of the texts
RARE_REPLACEMENTS = 0.02  # by one from the whole vocabulary
SPLICED_TEXTS = 0.25  # which continue with the end of another text

# Any module, with the user's metric

MOST_LOADED_BYTES = 2**29  # of one split's inputs, targets and outputs
MOST_LOADED_EXAMPLES = 20_000
SCORING_MODULE_BATCH = 8
MOST_RESAMPLES = 200  # of the bootstrap
FEWEST_RESAMPLES = 30
BOOTSTRAP_BUDGET_FRACTION = 0.003  # for one candidate
MOST_MIXED_PRECISION_ERROR = 1e-3  # of the outputs' variance. Beyond it, the search computes in float32

# Quantizing to int8

CALIBRATION_EXAMPLES = 96
CALIBRATION_BATCH = 4
BIAS_CORRECTION_BATCHES = 8  # of the calibration batches
FRAGILITY_EXAMPLES = 64  # on which the rounding error of a range of layers is measured
MOST_LAYER_RANGES = 10  # that are quantized one at a time, to find the fragile layers
LEAST_ROUNDING_ERROR = 0.3  # of the cuts' error. Below this, leaving layers in float would not help
FRAGILE_ERROR_FRACTION = 0.9  # that the layers which stay in float account for

# Mixed precision for language models

MOST_MIXES = 4  # for one request
MIX_GAIN = 0.99  # a further mix must promise at most this fraction of the best cost so far
MIX_LATENCY_MARGIN = 1.01  # for each mix that has missed
MIX_DROP_MARGIN = 0.93  # of the limit, at which a mix aims
DIVERGENCE_PER_PERCENT = 0.008  # nats for 1% of perplexity, until a candidate has been measured
FINAL_EVALUATIONS = 1.3  # the time for the test text and the hand-over, in evaluations of a candidate
FILES_BEYOND_TIMING = 2  # a mix and its refit
ADVISED_EVALUATIONS = 20  # a search evaluates about ten files, and advice on the minutes allows for twice that
FEWEST_CALIBRATION_WINDOWS = 8
MOST_CALIBRATION_WINDOWS = 256
CALIBRATION_TIME_FRACTION = 0.8  # of the time that is free
MOST_HIDDEN_BYTES = 550e6  # for the hidden states of all calibration windows. A refit holds two such sets
MOST_SENSITIVITY_WINDOWS = 8
SENSITIVITY_IN_FORWARD_PASSES = 4
STORAGE_SECONDS = 8e-9  # for writing one weight in one format, reading it back and decoding it
GENERATED_FRACTION = 1 / 2  # of the calibration text, which the model writes itself
GENERATION_TIME_FRACTION = 0.12  # of the time that is left
FRACTION_BEFORE_REFIT = 0.15  # of the time for calibration, if a refit gets the rest
MOST_WINDOWS_BEFORE_REFIT = 64
WORTHWHILE_REFIT_WINDOWS = 16
REFIT_IN_FORWARD_PASSES = 2.4
REFIT_IN_FORMATS = 4  # it rounds to one format but tries every scale, and factors and solves with each Hessian
REFIT_TIME_FRACTION = 0.9  # of the time that is left for it
REFIT_GAIN = 0.85  # a refit is expected to leave at most this fraction of the divergence
BEST_REFIT_GAIN = 0.7  # if this fraction would meet the targets, the refit is spent on trying that
HOPELESS_FORMAT_FACTOR = 4  # a format is not timed if a file of it would exceed the limit this many times
RESTART_MINUTES_FACTOR = 2  # hurried work is done again once there is this many times the time for it
