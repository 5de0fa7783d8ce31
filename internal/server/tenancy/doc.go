// Package tenancy keeps Nomad's namespaces from reading or destroying each other's volumes and snapshots.
//
// Nomad lets any namespace register any volume by its ID, and no controller call says which namespace has made it.
// The driver therefore has two sources of knowledge:
//
//   - The path of a stage names the namespace. A volume gets an owner by its first stage at the latest, and no other
//     namespace can mount it. Snapshots, backups and copies inherit the owner in the engine.
//   - Nomad's list of volumes, which the job may read under an ACL policy, shows which namespaces have registered a
//     volume. The caller of a delete or an expansion is one of them.
//
// Where neither source identifies the caller, a delete is refused if there are signs of a second namespace, and is
// otherwise kept for an undelete.
//
// The checks run on the node that has the volume, so they also cover forwarded calls. They do not apply to the command
// line, whose user is root on a client.
package tenancy
