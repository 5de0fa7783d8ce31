package metrics

import (
	"strings"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Replicas are the volumes that have other homes, whatever this node's role.
type Replicas interface {
	IDs() []string
	Describe(id string) (volume.Volume, bool)
}

// replicaReading is how the homes of one volume were. These are kept apart from the readings of volumes, so that the
// many volumes with one home cost nothing for them, and because a standby has no reading of that kind.
type replicaReading struct {
	volumeLabels
	claim string
	homes volume.Homes
	at    time.Time
}

func readReplicas(node *Node) (all []replicaReading) {
	for _, id := range node.Replicas.IDs() {
		v, exists := node.Replicas.Describe(id)
		if homes := node.Homes(id); exists && len(homes.All) > 0 && homes.Role != string(ownership.Former) {
			all = append(all, replicaReading{volumeLabels{id, v.Name, v.Plugin}, v.Claim, homes, time.Now()})
		}
	}
	return all
}

func (r *replicaReading) isPrimary() bool { return r.homes.Role == string(ownership.Primary) }

var replicaMetrics = []volumeMetric[replicaReading]{
	{"volume_role", "1 for this node's role in a volume that has or had other homes.", func(r *replicaReading, emit emit) {
		// The claim is here too because only the primary has volume_claim_info, and may be the node that is down.
		if namespace, name, isClaimed := strings.Cut(r.claim, "/"); isClaimed {
			emit(1, "role", r.homes.Role, "claim_namespace", namespace, "claim", name)
		} else {
			emit(1, "role", r.homes.Role)
		}
	}},
	{"volume_sync_interval_seconds", "How often a volume's standbys are to get its changes.", func(r *replicaReading, emit emit) {
		if len(r.homes.All) > 1 {
			emit(int64(r.homes.SyncInterval.Seconds()))
		}
	}},
	{"volume_standby_lag_seconds", "The age of a standby's copy, as far as this node knows it.", func(r *replicaReading, emit emit) {
		for _, home := range r.homes.All {
			if home.Role == volume.StandbyHome && !home.AsOf.IsZero() {
				emit(int64(max(r.at.Sub(home.AsOf), 0).Seconds()), "standby", home.Node)
			}
		}
	}},
	{"volume_sent_bytes_total", "Bytes of a volume that this node has sent to another home.", func(r *replicaReading, emit emit) {
		for i, home := range r.homes.All {
			if home.SentBytes > 0 || r.isPrimary() && i > 0 {
				emit(home.SentBytes, "to", home.Node)
			}
		}
	}},
	{"volume_primary_silent", "On a standby, 1 if the last call to the volume's primary has failed.", func(r *replicaReading, emit emit) {
		if primary := r.homes.All[0]; !r.isPrimary() {
			emit(oneIf(primary.Err != nil), "primary", primary.Node)
		}
	}},
	{"volume_diverged_snapshots", "This node's snapshots of writes that a promotion has left behind.", func(r *replicaReading, emit emit) {
		emit(int64(r.homes.Diverged))
	}},
}
