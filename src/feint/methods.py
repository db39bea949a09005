"""Public classes of the attacks on classifiers, and `Method`, the base class of a custom attack."""

from feint.classifiers.methods.adba import ADBA as ADBA
from feint.classifiers.methods.admm.attacks import BoAdmm as BoAdmm
from feint.classifiers.methods.admm.attacks import BoZoAdmm as BoZoAdmm
from feint.classifiers.methods.admm.attacks import ZoAdmm as ZoAdmm
from feint.classifiers.methods.apgd.method import Apgd as Apgd
from feint.classifiers.methods.auto.attack import Auto as Auto
from feint.classifiers.methods.autozoom import AutoZoom as AutoZoom
from feint.classifiers.methods.bandits import Bandits as Bandits
from feint.classifiers.methods.base import Method as Method
from feint.classifiers.methods.boundary import Boundary as Boundary
from feint.classifiers.methods.carlini_wagner import CarliniWagner as CarliniWagner
from feint.classifiers.methods.gfcs import GFCS as GFCS
from feint.classifiers.methods.hopskipjump import HopSkipJump as HopSkipJump
from feint.classifiers.methods.nes import Nes as Nes
from feint.classifiers.methods.pgd import Pgd as Pgd
from feint.classifiers.methods.sign_flip import SignFlip as SignFlip
from feint.classifiers.methods.sparse_rs import SparseRS as SparseRS
from feint.classifiers.methods.square import Square as Square
from feint.classifiers.methods.transfer import Transfer as Transfer
from feint.classifiers.methods.ttba import TtBA as TtBA
from feint.classifiers.methods.zoo import Zoo as Zoo
