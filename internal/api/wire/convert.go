// Package wire holds the messages that the peer protocol and the admin protocol share, and converts them.
//
// Each protocol still has its own Plugin: the first release sends a plugin's error as a message in the one and as text
// in the other, under the same field number.
package wire

import (
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Text repairs what protobuf would refuse to encode: paths and plugins' output are any bytes.
func Text(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

// Texts is Text for each of a list.
func Texts(texts []string) []string {
	valid := make([]string, len(texts))
	for i, text := range texts {
		valid[i] = Text(text)
	}
	return valid
}

// EncodeProblems puts problems into the protocols' terms.
func EncodeProblems(problems []volume.Problem) (encoded []*Problem) {
	for _, p := range problems {
		encoded = append(encoded, &Problem{Reason: string(p.Reason), Message: Text(p.Message), Unusable: p.Unusable})
	}
	return encoded
}

// EncodeDisks puts the state of disks into the protocols' terms.
func EncodeDisks(disks []volume.DiskStatus) (encoded []*Disk) {
	for _, d := range disks {
		encoded = append(encoded, &Disk{
			Name: Text(d.Name), Dir: Text(d.Dir), TotalBytes: d.TotalBytes, FreeBytes: d.FreeBytes,
			ReservedBytes: d.ReservedBytes, AvailableBytes: d.AvailableBytes, Problems: EncodeProblems(d.Problems),
		})
	}
	return encoded
}
