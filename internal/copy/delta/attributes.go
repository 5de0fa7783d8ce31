package delta

import (
	"encoding/binary"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
)

// mostXattrNames is the kernel's limit on the list of a file's extended attributes.
const mostXattrNames = 64 << 10

// fixedStatus is the start of a status record.
type fixedStatus struct {
	Kind, Mode, UID, GID, Major, Minor uint32
	Accessed, Modified                 timestamp
}

type timestamp struct {
	Seconds int64
	Nanos   uint32
}

func timestampOf(t time.Time) timestamp { return timestamp{t.Unix(), uint32(t.Nanosecond())} }
func (t timestamp) time() time.Time     { return time.Unix(t.Seconds, int64(t.Nanos)) }

func statusOf(a *tree.Attributes) fixedStatus {
	return fixedStatus{a.Kind, a.Mode, a.UID, a.GID, a.Major, a.Minor, timestampOf(a.Accessed), timestampOf(a.Modified)}
}

// hasAttributes reports whether a file exists and has these attributes, apart from the access time.
func hasAttributes(n *tree.Node, want *tree.Attributes) (bool, error) {
	if n == nil {
		return false, nil
	}
	has, err := n.Attributes()
	if err != nil {
		return false, err
	}
	has.Accessed = want.Accessed
	return statusOf(has) == statusOf(want) && has.Size == want.Size && has.Link == want.Link && slices.Equal(has.Xattrs, want.Xattrs), nil
}

func putAttributes(out output, a *tree.Attributes) error {
	for _, x := range a.Xattrs {
		if err := out.put(record{xattr, int64(len(x.Name)), []byte(x.Name + x.Value)}); err != nil {
			return err
		}
	}
	payload, err := binary.Append(nil, order, statusOf(a))
	if err != nil {
		return err
	}
	return out.put(record{kind: status, payload: append(payload, a.Link...)})
}

// attributes reads the attributes that begin with the given record, which must be those of one of these kinds of file.
func (r *receiver) attributes(next record, kinds ...uint32) (_ *tree.Attributes, err error) {
	var xattrs []tree.Xattr
	for names := int64(0); next.kind == xattr; {
		names += next.number
		if next.number <= 0 || next.number > int64(len(next.payload)) || names > mostXattrNames {
			return nil, damaged("an extended attribute has a name of %d bytes", next.number)
		}
		xattrs = append(xattrs, tree.Xattr{Name: string(next.payload[:next.number]), Value: string(next.payload[next.number:])})
		if next, err = r.next(); err != nil {
			return nil, err
		}
	}
	if next.kind != status {
		return nil, unexpected(next)
	}
	var s fixedStatus
	length, err := binary.Decode(next.payload, order, &s)
	if err != nil || !slices.Contains(kinds, s.Kind) || s.Mode&^0o7777 != 0 || (s.Kind == unix.S_IFLNK) != (length < len(next.payload)) {
		return nil, damaged("a file's attributes do not fit its kind")
	}
	return &tree.Attributes{
		Kind: s.Kind, Mode: s.Mode, UID: s.UID, GID: s.GID, Major: s.Major, Minor: s.Minor,
		Accessed: s.Accessed.time(), Modified: s.Modified.time(), Link: string(next.payload[length:]), Xattrs: xattrs,
	}, nil
}
