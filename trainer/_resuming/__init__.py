"""What a trainer keeps in its run folder, and taking it back when a script is run again.

_run_state     a trainer's courses: saving them, and restoring them at the right call
_optimizing    resuming an optimizer and its schedule, which the script may have changed
_found         what an earlier launch left, and whether it is of this run
_model_state   one model's weights, optimizer and scheduler
_script        the layers, transforms and settings that a script gives, with `_facts`
_data_marks    telling the training data from other data
_finite        `StopOnNonFinite`, and keeping NaN out of checkpoints
_run_folder    the folder and its checkpoints
_checkpoint    `Checkpoint`, and when the next save is due
_lock          one job at a time, in a folder that holds no links or pipes
"""
