"""The constants that can change the default method's answer, besides `confirm.alpha`.

docs/algorithm.md says where each one acts.
"""

# Tests

# The fraction of alpha for the marginal tests. Most signal shows there, and on few rows only there.
MARGINAL_ALPHA_FRACTION = 0.7
# Rounds of conditional tests. Each can reveal one more layer of columns that matter only given
# others; the 11-input multiplexer needs five.
MAX_ROUNDS = 8
# Columns accepted in a round, and sets that are stratified on. They serve only to increase power.
MAX_CONDITIONING_COUNT = 48
# The null model's ridge penalty. A proxy would explain the shrinkage bias of a larger one,
NULL_MODEL_PENALTY = 0.03
# and below this fraction of the target's variance, residuals are mostly that bias.
MIN_RESIDUAL_VARIANCE = 1e-4
# The omnibus tests' weight against the trend tests. It costs about 1 point of power on a line.
OMNIBUS_WEIGHT = 0.4
# The observations that a bin, a frequency band or a set of clusters needs for a usable estimate.
MIN_SAMPLE_SIZE = 12
# A floor on relative variances. Below it they reflect binning error or an overconfident model.
MIN_VARIANCE_FRACTION = 0.02
# The rows sampled for quantiles, for the test of tails, and for GLS.
MAX_TEST_SAMPLE_ROWS = 60_000

# Tests: heavy tails

# A target is heavy-tailed above this kurtosis; the exponential distribution has 9.
HEAVY_TAIL_KURTOSIS = 12
# The half-width of a target's bulk: 2 standard deviations of a normal distribution.
BULK_MADS = 3
# The ratio of a target's variance to its bulk's from which winsorizing is worth its bias.
MIN_VARIANCE_RATIO = 10
# Residuals are clipped at this many upper quartiles of their magnitude or more: 2.9 standard
# deviations of a normal distribution, which costs it no power.
MIN_CLIPPING_FACTOR = 2.5
# The relative efficiency from which Huber scores repay the price of a second test.
MIN_EFFICIENCY_GAIN = 1.2
# The level at which a column counts as changing the tails or the spread, or a season as present.
# It is small because a false positive costs power or validity.
PRETEST_ALPHA = 0.005
# A log p-value (z = 20) that no change of spread explains. It saves a second test on large tables.
CONCLUSIVE_LOG_P = -200

# Tests: interactions

# Multiplications for one scan of pairs: a few hundredths of a second.
SCAN_OPERATION_BUDGET = 2e9
# The fraction of that budget by interaction order. Higher orders are rarer.
SCAN_BUDGET_FRACTIONS = frozendict({2: 1.0, 3: 0.2, 4: 0.075, 5: 0.025, 6: 0.025})
# The measured cost, in multiplications, of calling a matrix product and of each entry of it.
MATMUL_OVERHEAD, ENTRY_OVERHEAD = 1.5e6, 500
# The factor on the budget before an empty list is returned.
FINAL_SCAN_BUDGET_FACTOR = 60
# The best sets of a scan that are tested. A later round finds the rest.
MAX_SCAN_CANDIDATES = 12
# A coarse stratified test must reach this fraction of the critical log p-value for the fine one.
PRESCREEN_FACTOR = 0.6
# The last resort for high orders. With more columns, annealing rarely visits an interaction.
ANNEALING_STEPS, MAX_ANNEALING_COLUMNS = 900, 150
# Two columns can mask their difference from this correlation. Each such pair costs a pass.
MIN_PAIR_CORRELATION, MAX_CORRELATED_PAIRS = 0.85, 500

# Tests: dependent rows

# The lag-1 autocorrelation below which a column is tested as independent between rows.
MIN_AUTOCORRELATION = 0.1
# Each band has its own variance. Wider bands hide seasonal effects.
BANDS_PER_OCTAVE = 2
# The weights of a linear trend, a trend in normal scores, and the omnibus test. Nonlinear terms
# distort a slow column's increments, so they have less weight than on independent rows.
GLS_TERM_WEIGHTS = (0.7, 0.15, 0.15)
# A number with more values than months gets a cosine basis instead of indicators.
MAX_DISCRETE_LEVELS = 12
# A linear term is clipped here, which bounds an outlier's leverage and spares a random walk.
MAX_STANDARD_DEVIATIONS = 6
# Low-pass tests, in Nyquist frequencies. A lagged cause is coherent with the target only at
# wavelengths above its lag. The last keeps only the group means.
LOW_PASS_CUTOFFS = (1 / 4, 1 / 16, 1 / 64, 1e-9)
# The same for the likelihood ratio test, which finds seasonal columns.
SEASONAL_CUTOFFS = (1, 1 / 16)
# The weight of all those tests against the full-spectrum test.
BAND_LIMITED_WEIGHT = 0.15
# A clock's period means have more than this R² on time,
MIN_CLOCK_R2 = 0.5
# and, unless monotonic, at most this ratio of slow to faster noise. A random walk has about 24.
MAX_CLOCK_NOISE_RATIO = 2.5
# The cosine components of the trend test. Higher ones say little about the long-run variance.
TREND_COMPONENT_COUNT = 48

# Models

# The rows that models are fitted on. The tests use all rows; this many settle a curve's shape.
MAX_MODEL_ROWS = 20_000
FOLD_COUNT = 5
# From this many rows the blend uses three folds, since the training size no longer limits it.
LARGE_SAMPLE_ROWS = 1000
# The trees' learning rate. It is high because subsets are compared, not deployed.
LEARNING_RATE = 0.25
# Ridge penalties per column, in rows; the held-out loss chooses one. The smallest lets linear
# terms fit the difference of two nearly collinear columns.
RIDGE_PENALTIES = (8.0, 1.0, 0.1, 3e-3)
BLEND_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)  # of the additive model
TREES_PER_EVALUATION = 6  # of the held-out loss
MAX_TREES = 300
EARLY_STOPPING_TOLERANCE = 0.004  # the minimum improvement per evaluation, relative to the skill
LOSS_BLOCK_COUNT = 100  # enough to estimate a standard error within 10%
MIN_RARE_FRACTION = 0.3  # of the sample, reserved for all rare strata together
MAX_ITERATIONS = 12
MAX_BASIS_TERMS = 200  # large subsets get fewer knots, since a fit is quadratic in the term count
MAX_INTERACTION_CELLS = 36  # larger contingency tables get no indicators; the trees model them
MAX_UNSAMPLED_COLUMNS = 8  # subsampling so few columns could hide an interaction
PRIOR_ROWS = 10  # the pseudocount that shrinks a level's effect, like LightGBM's cat_smooth
MIN_LEAF_ROWS = 20  # LightGBM's min_data_in_leaf; small tables use 1/30 of their rows
# The probability of encoding any part that has no effect. The choice precedes the tests, so this
# bounds what it can add to their error rate.
ENCODING_ALPHA = 0.005
# Codes lose their order in the models, so their effects must have this much variance: relative to
# that of the column's trend, and to the target's.
MIN_CODE_TREND_RATIO, MIN_CODE_VARIANCE = 0.25, 0.005
MAX_DISTINCT_FRACTION = 2 / 3  # of the rows, for whole numbers to be tried as codes

# Ranking

# The eligible items with the best evidence that are ranked. The Gram matrix is quadratic in this.
MAX_RANKED_ITEMS = 400
# A step is quadratic in the size of the list.
MAX_STEPWISE_STEPS = 100
# The extra ridge penalty on a nonlinear term, in rows: a curve needs more evidence than a line.
NONLINEAR_PENALTY = 30
# A term is dropped if this fraction of its norm or less is not in its column's earlier terms.
MIN_TERM_NORM = 0.1
# Folds are repeated until so many rows were held out, which averages out the split on small tables,
RESAMPLED_ROWS = 4000
# but at most this often.
MAX_REPEATS = 4
# A fold re-screens this multiple of the eligible count. Its best items on 80% of the rows are
# nearly always among those.
RESCREENING_FACTOR = 4
# Trees for each step of recursive elimination. Later ones add mostly noise to the gains.
RFE_TREE_COUNT = 30
# Trees challenge subsets up to this size. Longer ones share most of their columns anyway.
MAX_CHALLENGED_SIZE = 20

# Size

# The fraction of the skill, or of the remaining loss if less, that a shorter list may give up.
TOLERANCE = 0.005
# The ratio of consecutive sizes on the path, and in recursive elimination.
SIZE_RATIO = 2**0.5
# The resamples' curve ends here, as its cost is cubic. The blend can still extend a list past it.
MAX_PROPOSED_SIZE = 160
# The path is scored at least to this size, so that `at` has good short lists.
MIN_PATH_SIZE = 10
# In comparisons, each of many classes has at least this weight, well above the tolerance.
MIN_CLASS_WEIGHT = 0.02
# The blend may shorten a list only if the selection bias is at most this fraction of its skill.
MAX_SELECTION_BIAS = 0.05
# The z-score from which a paired difference is significant,
MIN_Z_SCORE = 2.0
# and that for the best of many comparisons.
DECISIVE_Z_SCORE = 3.0
# From this R², two columns are near copies, and the first of them represents both.
MAX_PROXY_R2 = 0.9

# The user's own estimator and metric

# The extensions of the previous subset that each of two least-squares models proposes. With the
# trees' proposals, that makes at most eight cross-validations for each size.
PROPOSALS_PER_MODEL = 2
# Folds are divided until a standard error rests on so many scores. Each costs a call of the scorer.
MIN_SCORE_BLOCKS = 10
# The fraction of alpha for the tests of quantiles, where the metric does not reward the mean.
QUANTILE_ALPHA_FRACTION = 0.5
# A list is clearly below all columns if it lacks this fraction of their skill: ten tolerances.
MAX_SHORTFALL = 10 * TOLERANCE
MAX_RECONSIDERED_COLUMNS = 5  # each costs a cross-validation
MAX_PATH_ATTEMPTS = 5  # the proxies of a drifted column replace it, and must be removed too

# Reasons

# The R² on a feature from which a column is "redundant with" it.
MIN_REDUNDANCY_R2 = 0.5
# The fraction of a feature's contribution that a stand-in must restore.
MIN_RESTORED_FRACTION = 0.8
