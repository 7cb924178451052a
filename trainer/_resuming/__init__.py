"""What a trainer keeps in its run folder, and taking it back when a script is run again.

_run          saving, and restoring at the right call
_run_folder   the folder's checkpoints, and when the next is due
_lock         one job at a time
_own_files    refusing links and pipes among the trainer's files
_found        the checkpoint that a launch found, and whether it is of this run
_calls        which calls of the script are repeats
_course       one model's place in its training
_model_state  one model's weights, optimizer and scheduler
_data_marks   telling the training data from other data
"""
