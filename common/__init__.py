"""What the training scripts share. Scripts call this package; it never calls a script.

Each paper's method is whole in one file:

    CheckFreq                   checkpoint/checkfreq.py
    Pufferfish                  models/lowrank.py
    Stochastic Gradient Push    sync/gossip.py
    MG-WFBP                     sync/mgwfbp.py
    mL-BFGS                     optim/mlbfgs.py
"""
