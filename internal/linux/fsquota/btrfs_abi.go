package fsquota

import (
	"encoding/binary"
	"math"
	"os"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
)

// From linux/btrfs.h and linux/btrfs_tree.h.
const (
	btrfsIoctl        = 0x94 << 8
	iocTreeSearch     = btrfsIoctl | 17 | ioctl.Read | ioctl.Write
	iocInodeLookup    = btrfsIoctl | 18 | ioctl.Read | ioctl.Write
	iocWaitSync       = btrfsIoctl | 22 | ioctl.Write
	iocSnapshotCreate = btrfsIoctl | 23 | ioctl.Write
	iocStartSync      = btrfsIoctl | 24 | ioctl.Read
	iocSubvolCreate   = btrfsIoctl | 24 | ioctl.Write
	iocQgroupCreate   = btrfsIoctl | 42 | ioctl.Write
	iocQgroupLimit    = btrfsIoctl | 43 | ioctl.Read
	iocQuotaRescan    = btrfsIoctl | 44 | ioctl.Write
	iocSubvolDestroy  = btrfsIoctl | 63 | ioctl.Write

	rootTree  = 1
	quotaTree = 8

	rootRefKey      = 156
	qgroupStatusKey = 240
	qgroupInfoKey   = 242
	qgroupLimitKey  = 244

	statusRescanning   = 1 << 1
	statusInconsistent = 1 << 2
	statusSimple       = 1 << 3
	limitReferenced    = 1 << 0
	subvolumeByID      = 1 << 4

	subvolumeInode = 256 // of every subvolume's root, and of nothing else
)

// The places of 64-bit words in the quota tree's items.
const (
	statusFlagsWord     = 2
	infoReferencedWord  = 1
	infoExclusiveWord   = 3
	limitFlagsWord      = 0
	limitReferencedWord = 1
)

type volumeArgs struct {
	fd    int64
	_     uint64
	flags uint64
	_     [4]uint64
	name  [4040]byte // or, with subvolumeByID, an ID
}

func named(name string) *volumeArgs {
	var args volumeArgs
	copy(args.name[:len(args.name)-1], name)
	return &args
}

type inodeLookupArgs struct {
	tree, object uint64
	_            [4080]byte
}

type qgroupCreateArgs struct{ create, id uint64 }

type qgroupLimitArgs struct {
	id, flags, referenced uint64
	_                     [3]uint64
}

type searchArgs struct {
	tree                 uint64
	minObject, maxObject uint64
	minOffset, maxOffset uint64
	_, maxTrans          uint64
	minType, maxType     uint32
	count, _             uint32
	_                    [4]uint64

	// The first result.
	_, _, offset uint64
	_, _         uint32
	data         [3960]byte
}

// item is an entry of one of btrfs's trees.
type item struct {
	offset uint64
	data   []byte
}

func (i item) word(n int) uint64 { return binary.LittleEndian.Uint64(i.data[8*n:]) }

// search returns the first item of an object and a type whose offset lies between first and last.
func search(file *os.File, tree, object uint64, kind uint32, first, last uint64) (_ item, found bool, _ error) {
	args := searchArgs{
		tree: tree, minObject: object, maxObject: object, minType: kind, maxType: kind,
		minOffset: first, maxOffset: last, maxTrans: math.MaxUint64, count: 1,
	}
	err := ioctl.Sized(file, iocTreeSearch, &args)
	return item{args.offset, args.data[:]}, err == nil && args.count > 0, err
}
