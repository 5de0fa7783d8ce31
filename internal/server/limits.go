package server

import (
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// CSI's size limits, in bytes.
const (
	mostString     = 128
	mostNodeID     = 256
	mostPath       = 4095
	mostCollection = 4 << 10 // a map, or a list of strings
)

// The driver's own limits. Decoding takes many times a request's size in memory, so gRPC refuses a larger
// one unread. They leave room for a topology that names each of 5,000 nodes twice, as requisite and as preferred.
const (
	mostRequestBytes = 1 << 20
	mostEntries      = 5000 // of a list of messages
)

// checkSizes refuses a CSI message with a field past its limit. It never quotes a value, which may be secret.
func checkSizes(message protoreflect.Message) (err error) {
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		err = checkField(field, value)
		return err == nil
	})
	return err
}

func checkField(field protoreflect.FieldDescriptor, value protoreflect.Value) error {
	size, most := 0, mostCollection
	switch name := string(field.Name()); {
	case field.IsMap():
		value.Map().Range(func(key protoreflect.MapKey, value protoreflect.Value) bool {
			size += len(key.String()) + len(value.String())
			return true
		})
	case field.IsList() && value.List().Len() > mostEntries:
		return volume.ErrInvalid.Errorf("%s has %d entries, and the driver takes %d: give fewer", name, value.List().Len(), mostEntries)
	case field.IsList():
		if strings.HasSuffix(name, "_ids") {
			most = mostString * value.List().Len() // CSI limits each ID of a group, and not their sum.
		}
		for i := range value.List().Len() {
			if item := value.List().Get(i); field.Message() == nil {
				size += len(item.String())
			} else if err := checkSizes(item.Message()); err != nil {
				return err
			}
		}
	case field.Message() != nil:
		return checkSizes(value.Message())
	case field.Kind() != protoreflect.StringKind:
	case strings.HasSuffix(name, "_path"):
		size, most = len(value.String()), mostPath
		if strings.ContainsRune(value.String(), 0) {
			return volume.ErrInvalid.Errorf("%s holds a NUL byte, which no path can: leave it out", name)
		}
	case name == "node_id":
		size, most = len(value.String()), mostNodeID
	default:
		size, most = len(value.String()), mostString
	}
	if size > most {
		return volume.ErrInvalid.Errorf("%s is %d bytes long, and CSI allows %d: shorten it", field.Name(), size, most)
	}
	return nil
}
